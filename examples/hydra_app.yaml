rate: 0.01

hydra:
  run:
    dir: outputs/${oc.env:REQUEUE_BRIDGE_RUN,${now:%Y-%m-%d_%H-%M-%S}}
  sweep:
    dir: ${hydra.run.dir}
