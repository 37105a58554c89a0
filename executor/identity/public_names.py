"""The dotted names under which Stepwell's public functions and classes are hashed.

A library's function or class counts by its module and name. Ours keep the name that they were first released
under, wherever they live now, so that moving one reruns nobody's work. Never edit an entry.
"""

_FIRST_RELEASED_IN = {
    "analysis.archive": "read_archive",
    "analysis.errors": "AnalysisError",
    "analysis.frames": "load",
    "analysis.question": "Question",
    "analysis.ranking": "Rule rank",
    "analysis.report": "write_report",
    "analysis.run": "Run",
    "executor.arguments": "setting",
    "executor.artifacts": "Artifact",
    "executor.commands.declaring": "command",
    "executor.errors": "RunFailed UsageError require",
    "executor.estimates": "Estimate Hardware",
    "executor.launch": "main run",
    "executor.resources": "Resources",
    "executor.sources": "Source",
    "executor.steps": "Step step",
    "executor.worker.context": "Checkpoint Context",
    "posttrain.config": "DpoConfig SftConfig",
    "posttrain.hub": "HubModel",
    "posttrain.pipeline": "Pipeline dpo sft",
    "posttrain.settings": "Compute Holdout Lora Reading Sampling Training",
}
_MODULES = {
    (module.partition(".")[0], name): module
    for module, names in _FIRST_RELEASED_IN.items()
    for name in names.split()
}


def hashed_name(module: str, qualname: str) -> str:
    """The dotted name that stands in a hash for a function or class outside the project."""
    return f"{_MODULES.get((module.partition('.')[0], qualname.partition('.')[0]), module)}.{qualname}"
