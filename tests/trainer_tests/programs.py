"""Ordinary training scripts, which know nothing of Stepwell. They shuffle, drop out and accumulate."""

TRAINER = """
    import sys, time, torch
    from transformers import HfArgumentParser, Trainer, TrainingArguments, set_seed

    class Model(torch.nn.Sequential):
        def forward(self, x, labels):
            time.sleep(0.05 * self.training)
            return {"loss": torch.nn.functional.mse_loss(super().forward(x)[:, 0], labels)}

    (args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
    set_seed(0)
    rows = [{"x": x, "labels": x.sum()} for x in torch.randn(64, 4)]
    held_out = [{"x": row["x"], "labels": row["labels"] / 3} for row in rows[:8]]  # Best early on.
    model = Model(torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))
    trainer = Trainer(model, args, train_dataset=rows, eval_dataset=held_out)
    trainer.evaluate()
    trainer.train()
    trainer.evaluate(metric_key_prefix="test")
    trainer.save_model()
"""
TRAINER_FLAGS = """
    --output_dir={out} --max_steps=64 --per_device_train_batch_size=4 --gradient_accumulation_steps=2
    --logging_steps=7 --eval_strategy=epoch --save_strategy=epoch --save_total_limit=2
    --load_best_model_at_end --use_cpu --disable_tqdm=true --resume_from_checkpoint={resume}
"""

LIGHTNING = """
    import sys, time, torch
    import lightning as L
    from lightning.pytorch.callbacks import ModelCheckpoint
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset

    class Model(L.LightningModule):
        def __init__(self, lr):
            super().__init__()
            self.lr = lr
            self.net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))

        def loss(self, batch):
            return torch.nn.functional.mse_loss(self.net(batch[0])[:, 0], batch[1])

        def training_step(self, batch, _):
            time.sleep(0.05)
            self.log("loss", loss := self.loss(batch), on_epoch=True)
            return loss

        def validation_step(self, batch, _):
            self.log("val_loss", self.loss(batch))

        def test_step(self, batch, _):
            self.log("test_loss", self.loss(batch))

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), self.lr)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)]

    L.seed_everything(0)
    x = torch.randn(128, 4)
    train = DataLoader(TensorDataset(x, x.sum(1)), batch_size=4, shuffle=True)
    held_out = DataLoader(TensorDataset(x[:8], x[:8].sum(1) / 3))  # Best early on.
    trainer = L.Trainer(
        max_epochs=4, accumulate_grad_batches=2, log_every_n_steps=5, val_check_interval=0.5,
        callbacks=[ModelCheckpoint(monitor="val_loss")], enable_progress_bar=False, devices=int(sys.argv[2]),
    )
    trainer.fit(Model(float(sys.argv[1])), train, held_out)
    trainer.test(dataloaders=held_out, ckpt_path="best")
"""

# The manual's protocol, around a Trainer.
SELF_REPORTING = TRAINER.replace(
    "    trainer.train()\n",
    """
    import json, os, transformers

    class Report(transformers.TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, **_):
            self.report(state, **{name: it for name, it in metrics.items() if name.endswith("loss")})

        def on_save(self, args, state, control, **_):
            self.report(state, checkpoint=f"checkpoint-{state.global_step}")

        def report(self, state, **row):
            with open(os.environ["STEPWELL_METRICS"], "a") as file:
                print(json.dumps({"step": state.global_step, **row}), file=file)

    trainer.add_callback(Report())
    trainer.train(os.environ["STEPWELL_RESUME"] or None)
""",
)

HYDRA = """
    import hydra, tensorboardX, torch.utils.tensorboard

    @hydra.main(config_path=None, version_base="1.3")
    def main(config):
        folder = hydra.core.hydra_config.HydraConfig.get().runtime.output_dir
        with torch.utils.tensorboard.SummaryWriter(folder) as writer:
            writer.add_scalar("loss", torch.tensor(config.loss), 100)
            writer.add_scalars("accuracy", {"val": 0.25}, global_step=200)
        with tensorboardX.SummaryWriter(folder) as writer:
            writer.add_scalar("x", 3, 300)

    main()
"""
