"""The kinds of value that several tables take. A description completes the sentence "it must be ..." in an error."""

from typing import Annotated

from msgspec import Meta

_SWITCH, _RATE = Meta(description="true or false, without quotes"), Meta(description="a number from 0 to 1")
_Share = Annotated[float, Meta(ge=0, le=1)]

Switch = Annotated[bool, _SWITCH]
OptionalSwitch = Annotated[bool | None, _SWITCH]
Rate = Annotated[_Share, _RATE]
OptionalRate = Annotated[_Share | None, _RATE]
Seconds = Annotated[float, Meta(gt=0, le=86_400, description="a number of seconds, above 0 and up to 86400")]
Count = Annotated[int, Meta(ge=1, description="a whole number, 1 or more")]

# These get their description where they are used.
Text = Annotated[str, Meta(pattern=r"\A[^\x00]*\Z")]
Ascii = Annotated[str, Meta(pattern=r"\A[ -~]*\Z")]
