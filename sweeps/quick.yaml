# A first sweep, which a laptop finishes in minutes: three learning rates, four steps each.
experiment: ../experiments/tune_lora/common.py:build
name: quick_lr{lr}
base: {adapter: {rank: 8, alpha: 8}, batch_size: 4, steps: 4, eval_every: 2}
matrix:
  lr: [1e-5, 1e-4, 1e-3]
select: {minimize: eval/val/loss, winner_only: export}
