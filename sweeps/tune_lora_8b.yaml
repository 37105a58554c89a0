# tune_lora.yaml at full size. It needs a cluster in stepwell.toml, and preference pairs of your own:
#   stepwell sweep sweeps/tune_lora_8b.yaml train_data=gs://BUCKET/pairs.jsonl
experiment: posttrain:dpo
name: lora_8b_lr{lr}_seed{seed}
base:
  model: marin-community/marin-8b-instruct
  adapter: {rank: 64, alpha: 64}
  beta: 0.1
  epochs: 1
  batch_size: 64
  max_length: 4096
  precision: bfloat16
  resources: {accelerator: v5p-8, regions: [us-central1, us-east5]}
matrix:
  lr: [1e-6, 2.5e-6, 3.75e-6, 4.5e-6, 5e-6, 6.25e-6, 7.5e-6, 8.75e-6, 1e-5]
  seed: [0, 2]
select:
  maximize: eval/val/dpo_accuracy
  then_minimize: eval/val/loss
  mean_over: seed
  winner_only: export
