# Which learning rate suits LoRA-DPO? Nine rates and two seeds, on the small default model.
# Add --halving to stop the weaker rates early, or --smoke to try the whole graph first.
experiment: ../experiments/tune_lora/common.py:build
name: lora_lr{lr}_seed{seed}
base: {beta: 0.1, adapter.rank: 64, adapter.alpha: 64, epochs: 1}
matrix:
  lr: [1e-6, 2.5e-6, 3.75e-6, 4.5e-6, 5e-6, 6.25e-6, 7.5e-6, 8.75e-6, 1e-5]
  seed: [0, 2]
select:
  maximize: eval/val/dpo_accuracy
  then_minimize: eval/val/loss
  mean_over: seed
  winner_only: export
