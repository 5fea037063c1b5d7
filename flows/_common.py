"""What the built-in flows share."""

from pathlib import Path

from etsuite.flow.definition import Limit, TestFlow


def shipped_expectations(name: str) -> Path | None:
    path = Path(__file__).parent / "expectations" / f"{name}.toml"
    return path if path.exists() else None


def install_extra(extra: str) -> str:
    return f'pip install ".[{extra}]" in a checkout of etsuite'


def warm_up(flow: TestFlow) -> None:
    from etsuite.pipeline.warm_up import lower_tiny_model

    lower_tiny_model(flow)


def static_shapes_only(reason: str) -> Limit:
    return Limit(reason, lambda trial: "dynamic" in trial.result.tags)
