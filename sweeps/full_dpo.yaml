# The baseline for tune_lora.yaml: DPO on all the weights, with three seeds.
experiment: ../experiments/tune_lora/common.py:build
name: full_lr{lr}_seed{seed}
base: {adapter: null, lr: 5e-7, beta: 0.1, epochs: 1}
matrix:
  seed: [0, 1, 2]
select: {maximize: eval/val/dpo_accuracy, then_minimize: eval/val/loss, mean_over: seed}
