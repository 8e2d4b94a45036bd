"""What users send to the routes of runs."""

from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, Field, StrictBool, StrictInt, model_validator

from counterfoil.admin.schemas import Label, Usd
from counterfoil.config.checks import is_http_url
from counterfoil.store.jobs.rows import Status

MAX_TRIALS = 5000
UPLOADED = "upload:"  # what the URL of an uploaded archive starts with


def _fetchable(url: str) -> str:
    if not (is_http_url(url) or (url.startswith(UPLOADED) and url.isascii() and url.isprintable())):
        raise ValueError("`task_archive_url` must be an http or https URL, or the one that an upload gave")
    return url


def _has_words(text: str) -> str:
    if not text.strip() or "\0" in text:
        raise ValueError("must be text that is not blank")
    return text


HarborAgent = Annotated[
    str, Field(pattern=r"^[a-z0-9][a-z0-9_.-]{0,63}$", description="One of Harbor's own, such as codex or oracle.")
]
Timeout = Annotated[float | None, Field(gt=0, le=86_400, description="For each agent. By default, the task's own.")]


class AgentRun(BaseModel, extra="forbid"):
    instruction: Annotated[str, Field(min_length=1), AfterValidator(_has_words)]
    model: Label
    harbor_agent: HarborAgent | None = None
    budget_usd: Usd | None = None
    timeout_sec: Timeout = None


class Agent(BaseModel, extra="forbid"):
    name: Label
    harbor_agent: HarborAgent
    model: Label | None = None


class TaskMetadata(BaseModel):
    task_archive_url: Annotated[str, Field(max_length=8192), AfterValidator(_fetchable)]


class Caps(BaseModel, extra="forbid"):
    budget_usd: Annotated[Usd | None, Field(description="For all trials together.")] = None
    trial_budget_usd: Usd | None = None


class ExecuteTasks(Caps):
    task_slug: Label
    metadata: TaskMetadata
    agents: Annotated[list[Agent], Field(min_length=1, max_length=64)]
    tasks: Annotated[
        list[Label] | None, Field(min_length=1, max_length=MAX_TRIALS, description="Of a dataset, by their folders.")
    ] = None
    n_attempts: Annotated[StrictInt, Field(ge=1, le=MAX_TRIALS)] = 1
    n_concurrent: Annotated[StrictInt, Field(ge=1, le=10_000)] = 1
    timeout_sec: Timeout = None
    accept_host_tools: Annotated[StrictBool, Field(description="In place of an image that cannot be had.")] = False

    @model_validator(mode="after")
    def _names_differ(self) -> Self:
        if len({agent.name for agent in self.agents}) < len(self.agents):
            raise ValueError("each of the `agents` needs a name of its own")
        return self


class Rerun(Caps):
    errors_only: Annotated[StrictBool, Field(description="Leaves out trials that ran well and scored 0.")] = False


class JobQuery(BaseModel):
    correlation_id: Annotated[str | None, Field(max_length=1024, pattern=r"^[^\x00]*$")] = None
    status: Status | None = None
    page: Annotated[int, Field(ge=1, le=10**6)] = 1
    page_size: Annotated[int, Field(ge=1, le=200)] = 50
