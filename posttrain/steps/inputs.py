"""Checks and normalizes the arguments that several steps share."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from executor import Artifact, UsageError
from posttrain.settings import Training

_ENDING_TOKENS = 3  # A template may put a line break after its stop token.


def checked_model(model: Artifact, caches: Sequence[Artifact]) -> Path:
    from posttrain.data.token_cache import read_metadata
    from posttrain.hf import folders

    folder = folders.model_folder(model.path)
    for cache in caches:
        folders.check_model(folder, read_metadata(cache.path))
    return folder


def small_files(run: Artifact) -> Path:
    """Fetch a run's settings and scores, without its weights."""
    return run.fetch(lambda name: not name.endswith(".safetensors"))


def trained_weights(run: Artifact, checkpoint: str | None) -> Path | None:
    """Fetch what a run, or a checkpoint that it kept, has trained, without the optimizer's state."""
    from posttrain.hf import folders
    from posttrain.hf.weights import STATE_FILES

    def is_wanted(name: str) -> bool:
        path = PurePosixPath(name)
        kept_as = path.parts[1] if path.parts[0] == "checkpoints" and len(path.parts) > 2 else None
        return path.suffix != ".safetensors" or (kept_as == checkpoint and not path.match(STATE_FILES))

    return folders.trained_folder(run.fetch(is_wanted), checkpoint)


def check_can_stop(folder: Path, data: Artifact, training: Training) -> None:
    """Refuse LoRA if answers end with a token that the model never learnt, which no adapter can teach."""
    from posttrain.data.token_cache import TRAIN, open_datasets
    from posttrain.hf import folders
    from posttrain.hf.untrained import is_untrained

    if training.adapter is None or not (folder / "tokenizer.json").is_file():
        return
    added = {
        each["id"]: each["content"] for each in folders.read_json(folder / "tokenizer.json")["added_tokens"]
    }
    examples = open_datasets(data.path)[TRAIN]
    endings = (examples[n].answers[0][-_ENDING_TOKENS:].tolist() for n in range(min(len(examples), 256)))
    counts = Counter(token for ending in endings for token in ending if added.get(token, "").strip())
    for token, _ in counts.most_common(1):
        if token not in folders.stop_tokens(folder, []) and is_untrained(folder, token):
            raise UsageError(
                f"Answers end with {added[token]}, a token that this model was never trained on. LoRA leaves "
                "the embeddings as they are, so the model could not learn to stop. Set chat_template=plain, "
                "which ends answers with the model's own EOS, or adapter=null, or use an instruction-tuned "
                "model."
            )


def continued_folder(run: Artifact | None, checkpoint: str | None) -> Path | None:
    from posttrain.hf import folders

    return folders.trained_folder(run.path, checkpoint) if run else None


def as_list(artifacts: Artifact | Sequence[Artifact] | None) -> list[Artifact]:
    return [each for each in (artifacts if isinstance(artifacts, Sequence) else [artifacts]) if each]
