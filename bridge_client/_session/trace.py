"""For `rehearse --compare`: notes each step's batches, losses and state, in a file of this attempt and rank."""

from __future__ import annotations

import json
import os
from typing import Any, Callable

from bridge_client._protocol import environment, privacy, traces
from bridge_client._session.adapter import FitAdapter
from bridge_client._session.survey import Survey
from bridge_client._state import digests
from bridge_client._storage.places import private_folder


def requested() -> traces.Request | None:
    text = os.environ.get(environment.COMPARE)
    return traces.Request.parse(text) if text else None


def is_a_control() -> bool:
    """Such a run passes over the checkpoint of its unfinished fit, and trains that from the start."""
    return (request := requested()) is not None and request.role == traces.CONTROL


class Trace:
    """`has_resumed` says that the fit does not train from its start."""

    def __init__(self, adapter: FitAdapter, rank: int, stage: str, has_resumed: bool, request: traces.Request) -> None:
        self.running = False
        self._adapter, self._survey, self._rank, self._stage = adapter, Survey(adapter), rank, stage
        self._has_resumed, self._request = has_resumed, request
        self._steps_left, self._points = request.steps, 0
        self._beginning: dict[str, Any] = {}
        self._batches: list[str] = []
        self._losses: list[float] = []

    @property
    def awaits_a_save(self) -> bool:
        """Until then the fit is an ordinary one. All other steps are trained again, and must leave nothing behind."""
        return self._request.role == traces.UNDISTURBED and not self.running

    @property
    def is_over(self) -> bool:
        return self._steps_left <= 0

    def safe_point(self) -> None:
        if self.running:
            return self.step_taken()
        if not self._points:
            self._beginning = self._note(has_resumed=self._has_resumed, **self._survey.of_the_model())
        self._points += 1
        if not self.awaits_a_save and self._points >= self._request.points:
            self.begin()

    def begin(self) -> None:
        self.running = True
        self._path = private_folder(traces.FOLDER) / os.environ[environment.ATTEMPT]
        privacy.make(self._path)
        self._write(self._beginning)
        self._write(self._note(points=self._points, **self._survey.take()))

    def batch(self, batch: Any) -> None:
        try:
            self._batches.append(digests.of(batch))
        except Exception as error:
            self._batches.append(traces.UNREADABLE + type(error).__name__)

    def backward(self, backward: Callable[..., Any], loss: Any, *arguments: Any, **keywords: Any) -> Any:
        self._loss(loss)
        return backward(loss, *arguments, **keywords)

    def step(self, step: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """For a method that returns the loss."""
        self._loss(loss := step(*arguments, **keywords))
        return loss

    def step_taken(self) -> None:
        if self._batches or self._losses:
            unread = [one for one in self._batches if one.startswith(traces.UNREADABLE)]
            batches = {"the batch": unread[0] if unread else traces.OPAQUE + " ".join(self._batches)}
            losses = {"the loss": ", ".join(map(repr, self._losses))}
            self._write(self._note(**{traces.BATCHES: batches, traces.LOSSES: losses}, **self._survey.take()))
            self._batches, self._losses, self._steps_left = [], [], self._steps_left - 1

    def _loss(self, loss: Any) -> None:
        if self.running:
            self._losses.append(loss.detach().double().sum().item())

    def _note(self, **more: Any) -> dict[str, Any]:
        return {"stage": self._stage, "step": self._adapter.step, **more}

    def _write(self, note: dict[str, Any]) -> None:
        with open(self._path / f"{self._rank}.jsonl", "a", opener=privacy.opener) as file:
            print(json.dumps(note), file=file)
