"""Whole jobs that are disturbed several times in one run, and end bit for bit as they do alone."""

import pytest

from tests.rig import libraries


@pytest.fixture
def as_alone(tmp_path_factory):
    """Runs a script both ways, and gives the steps at which it resumed."""

    def compare(script, upsets):
        run = libraries.upset(tmp_path_factory.mktemp("upset"), script, upsets)
        assert run.result == libraries.alone(tmp_path_factory.mktemp("alone"), script).result, run.resumes()
        assert {how for _, how in run.resumes()} == {"exactly"}, run.resumes()
        return [step for step, _ in run.resumes()]

    return compare


@pytest.mark.full
def test_deepar_at_the_end_of_an_epoch_and_in_the_next(as_alone):
    assert as_alone("gluonts_deepar.py", "20:stop 27:stop") == [20, 27]


def test_sentence_transformers_with_no_duplicates_in_a_batch(as_alone):
    assert as_alone("sentence_pairs.py", "27:stop") == [27]


@pytest.mark.full
def test_a_resnet_on_four_ranks_with_augmentation_and_an_average(as_alone):
    """Each epoch has ten steps."""
    assert as_alone("resnet_ddp.py", "3:stop 13:stop 18:crash 20:stop") == [3, 13, 13, 20]
