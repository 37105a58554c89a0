# full_dpo.yaml at full size. It needs a cluster in stepwell.toml, and preference pairs of your own:
#   stepwell sweep sweeps/full_dpo_8b.yaml train_data=gs://BUCKET/pairs.jsonl
experiment: posttrain:dpo
name: full_8b_lr{lr}_seed{seed}
base:
  model: marin-community/marin-8b-instruct
  adapter: null
  lr: 5e-7
  beta: 0.1
  epochs: 1
  batch_size: 64
  max_length: 4096
  precision: bfloat16
  resources: {accelerator: v5p-16, regions: [us-central1, us-east5]}
matrix:
  seed: [0, 1, 2]
select: {maximize: eval/val/dpo_accuracy, then_minimize: eval/val/loss, mean_over: seed}
