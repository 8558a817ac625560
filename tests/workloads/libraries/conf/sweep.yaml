rate: 0.01
nodes: 1

hydra:
  job:
    chdir: true
