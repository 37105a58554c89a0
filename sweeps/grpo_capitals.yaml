# Which learning rate suits GRPO, and does it help to scale rewards? Add --halving to stop the weaker early.
experiment: ../experiments/grpo_capitals.py:build
name: grpo_lr{lr}_{scale_rewards}_seed{seed}
base:
  rewards: ["grpo_capitals:correct", "grpo_capitals:stops"]
matrix:
  lr: [5e-5, 2e-4, 8e-4]
  scale_rewards: [none, group]
  seed: [0, 1]
select:
  maximize: eval/val/reward
  mean_over: seed
  winner_only: export
