"""The filters that `logs`, `usage` and `export` share. A parameter is named after its field in the API."""

from typing import Annotated

import typer

from counterfoil.cli.options import Shape, checked


def option(about: str, *flags: str) -> typer.models.OptionInfo:
    info: typer.models.OptionInfo = typer.Option(*flags, help=about, rich_help_panel="Filters")
    return info


Since = Annotated[str | None, option("An ISO date or time, in UTC unless it says otherwise.", "--since")]
Until = Annotated[str | None, option("Likewise. A date covers that whole day.", "--until")]
Model = Annotated[str | None, option("The model, as the client named it.")]
Provider = Annotated[str | None, option("The provider's name.")]
Workspace = Annotated[str | None, option("The workspace's name.")]
User = Annotated[str | None, option("The member's name.", "--user", "--member")]
Key = Annotated[str | None, option("The key's name.", "--key")]
Tag = Annotated[str | None, option("A tag of the key.")]
Run = Annotated[str | None, option("A correlation id, or the session of a coding agent.")]
LogType = Annotated[str | None, option("endpoint for model calls; mcp, web_search, judge, audit or sdk.")]


def query_of(context: typer.Context, shape: type[Shape], *but: str) -> Shape:
    given = {name: value for name, value in context.params.items() if name in shape.model_fields and name not in but}
    return checked(context, shape, **given)
