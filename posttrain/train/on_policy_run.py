"""Puts together a run of GRPO or distillation, or the evaluation of one, from the arguments of its step."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from executor import Context
from posttrain.data import prompt_cache
from posttrain.data.chat import ChatTemplate, load_tokenizer
from posttrain.data.prompt_cache import PromptSet
from posttrain.data.token_cache import TRAIN
from posttrain.endpoint.client import Client
from posttrain.endpoint.config import Endpoint
from posttrain.hf import folders, peft
from posttrain.nn import devices, models
from posttrain.objectives import scores
from posttrain.planning.cost_model import CostModel
from posttrain.planning.execution_plan import Workload
from posttrain.planning.rollout_shapes import RolloutSizes, resident_bytes
from posttrain.planning.schedule import Schedule
from posttrain.rollouts.calls import Caller, open_caller
from posttrain.rollouts.feedback import Critic, RewardCritic, TeacherCritic
from posttrain.rollouts.rewards import TrainerState
from posttrain.rollouts.teachers import LocalTeacher, RemoteTeacher, Translator
from posttrain.settings import Compute, PolicyLoss, Rewards, Rollouts, Training
from posttrain.train.batches import Policy
from posttrain.train.continuation import Position
from posttrain.train.on_policy import Heartbeat, RolloutBatches, RolloutRunner
from posttrain.train.plan_selection import select_plan
from posttrain.train.rollout_evaluation import RolloutEvaluation
from posttrain.train.trainer import Trainer


@dataclass(frozen=True)
class OnPolicyRun:
    """`feedback` comes from rewards, from a teacher's folder, or from a teacher's endpoint."""

    ctx: Context
    model: Path
    tokenizer: Path
    data: Path
    rollouts: Rollouts
    compute: Compute
    feedback: Rewards | Path | Endpoint
    teacher_tokenizer: Path | None = None

    def train(
        self, training: Training, loss: PolicyLoss, suites: Sequence[Path], continues: Path | None
    ) -> dict:
        held_out = prompt_cache.open_prompts(self.data)
        with self._runner(list(held_out.values()), training.batch_size) as runner:
            prompts = held_out.pop(TRAIN)
            order = f"{prompts.examples.digest} {training.data_seed}"
            start = Position.load(continues).on_model(self.model).in_order(order)
            schedule = Schedule(training, len(prompts), start.examples)
            source = RolloutBatches(runner, prompts, loss, schedule, continues, start.updates)
            texts = scores.open_tasks(suites, scores.Objectives())
            evaluation = RolloutEvaluation(runner, held_out, texts, source.state_after)
            trainer = Trainer(
                self.ctx, self.model, source, evaluation, schedule, self.compute, start, continues
            )
            return trainer.run()

    def evaluate(
        self, run: Path | None, data: Path, suites: Sequence[Path], state: TrainerState, batch_size: int
    ) -> dict:
        """Measure the weights of `run`, or else the model's, on held-out sets. Returns a `Measurement`."""
        ctx, compute = self.ctx, self.compute
        held_out = prompt_cache.open_prompts(data)
        held_out.pop(TRAIN, None)
        with (
            self._runner(list(held_out.values()), batch_size) as runner,
            devices.use_mesh(),
        ):
            texts = scores.open_tasks(suites, scores.Objectives())
            evaluation = RolloutEvaluation(runner, held_out, texts, lambda _: state)
            architecture = folders.read_architecture(self.model)
            adapter = peft.read_lora_config(run) if run else None
            alone = CostModel(architecture, compute.precision)
            others = resident_bytes(alone, runner.sizes, PolicyLoss(), runner.critic.parameters, ctx.hardware)
            costs = CostModel(architecture, compute.precision, False, adapter, others)
            workload = Workload(tuple(evaluation.sets.values()), rollouts=runner.sizes)
            plan = select_plan(ctx, costs, workload, compute.micro_batch)
            evaluation.evaluate(0, Policy(*models.load_policy(self.model, run, compute.precision), plan))
        return asdict(evaluation.latest)

    @contextmanager
    def _runner(self, sets: list[PromptSet], batch_size: int) -> Iterator[RolloutRunner]:
        template = prompt_cache.open_template(self.data, load_tokenizer(self.tokenizer))
        sizes = RolloutSizes.of([each.examples for each in sets], batch_size, self.rollouts)
        heartbeat, precision = Heartbeat(self.ctx), self.compute.precision
        with open_caller(heartbeat) as caller:
            critic = self._critic(template, caller, batch_size * self.rollouts.group_size)
            yield RolloutRunner(
                self.ctx, self.model, template, self.rollouts, sizes, precision, critic, caller, heartbeat
            )

    def _critic(self, student: ChatTemplate, caller: Caller, batch: int) -> Critic:
        if isinstance(self.feedback, Rewards):
            return RewardCritic(self.feedback, caller, batch)
        teacher = student
        if self.teacher_tokenizer:
            tokenizer = load_tokenizer(self.teacher_tokenizer)
            teacher = student.for_tokenizer(tokenizer)
        translator = Translator(student, teacher)
        if isinstance(self.feedback, Endpoint):
            return TeacherCritic(RemoteTeacher(Client(self.ctx, self.feedback), translator))
        return TeacherCritic(LocalTeacher(self.feedback, translator, self.compute.precision))
