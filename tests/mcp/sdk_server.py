"""A server written with the official package. Given a listening socket's descriptor it speaks HTTP, else stdio."""

import socket
import sys

import uvicorn
from mcp.server.mcpserver import Context, MCPServer
from pydantic import BaseModel

server = MCPServer("sums", log_level="ERROR")


class Name(BaseModel):
    name: str


@server.tool()
async def add(a: int, b: int, ctx: Context) -> int:
    await ctx.report_progress(1, 2)
    return a + b


@server.tool()
def fail() -> str:
    raise ValueError("the tool's own words")


@server.tool()
async def greet(ctx: Context) -> str:
    return f"Hello, {(await ctx.elicit('Who is there?', Name)).data.name}"


@server.tool()
async def announce(ctx: Context) -> None:
    await ctx.notify_tools_changed()


@server.resource("notes://today")
def notes() -> str:
    return "Buy milk"


@server.prompt()
def review(code: str) -> str:
    return f"Review {code}"


if len(sys.argv) > 1:
    uvicorn.Server(uvicorn.Config(server.streamable_http_app(), log_level="error")).run(
        [socket.socket(fileno=int(sys.argv[1]))]
    )
else:
    server.run()
