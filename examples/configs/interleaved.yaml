# For examples/cli.py: four stages on two devices, so that each device waits less.
seed_everything: 0
model:
  depth: 8
  width: 64
data:
  batch_size: 32
optimizer:
  class_path: torch.optim.AdamW
  init_args:
    lr: 0.003
trainer:
  strategy:
    class_path: lightning_pipe.PipeStrategy
    init_args:
      schedule: interleaved
      chunks_per_rank: 2
      num_microbatches: 4
      timeout: "0:10:00"
  accelerator: cpu  # or gpu
  devices: 2
  max_steps: 100
