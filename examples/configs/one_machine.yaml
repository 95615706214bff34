# For examples/cli.py: two stages on one machine, with every choice left to the planner.
seed_everything: 0
model:
  depth: 4
  width: 64
data:
  batch_size: 32
optimizer:
  class_path: torch.optim.AdamW
  init_args:
    lr: 0.003
trainer:
  strategy: pipe
  accelerator: cpu  # or gpu
  devices: 2
  max_steps: 100
