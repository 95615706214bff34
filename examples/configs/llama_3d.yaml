# For examples/llama_3d.py: 2 stages x 2 replicas x 2 tensor shards. Llama brings its own tensor-parallel plan.
seed_everything: 0
model:
  depth: 4
  width: 64
data:
  batch_size: 8
trainer:
  strategy:
    class_path: lightning_pipe.PipeStrategy
    init_args:
      pipeline_parallel_size: 2
      data_parallel_size: 2
      tensor_parallel_size: 2
      sequence_parallel: true
      num_microbatches: 4
  accelerator: cpu  # or gpu
  devices: 8
  max_steps: 20
  gradient_clip_val: 1.0
  logger: false
  enable_checkpointing: false
