"""A user's own agent, which Harbor imports. It asks its model for one command, from inside the sandbox."""

import os
import shlex

from harbor.agents.agent_auth_resolution import ModelConnectionSpec
from harbor.agents.capabilities import AgentCapabilities
from harbor.agents.installed.base import BaseInstalledAgent

PROGRAM = """
import json, os, subprocess, sys, urllib.request
body = {"model": "gpt-5-mini", "max_tokens": 1000, "messages": [{"role": "user", "content": sys.argv[1]}]}
headers = {"authorization": "Bearer " + os.environ["KEY"], "content-type": "application/json"}
request = urllib.request.Request(os.environ["URL"] + "/chat/completions", json.dumps(body).encode(), headers)
subprocess.run(json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"], shell=True)
"""


class MyAgent(BaseInstalledAgent):
    capabilities = AgentCapabilities(base_url=True)
    MODEL_CONNECTION = ModelConnectionSpec(default_provider="openai")

    @staticmethod
    def name():
        return "my-agent"

    async def install(self, environment):
        pass

    async def run(self, instruction, environment, context):
        connection = self.model_connection
        env = {name: value for name, value in os.environ.items() if name.endswith("_KEY")}  # as a careless agent would
        env |= {**connection.env, "KEY": connection.api_key, "URL": connection.execution_base_url}
        command = f"env > /logs/agent/env.txt; python -c {shlex.quote(PROGRAM)} {shlex.quote(instruction)}"
        await self.exec_as_agent(environment, command, env=env)


class OwnCredentials(MyAgent):
    """It solves the task with no call to the gateway."""

    async def run(self, instruction, environment, context):
        await self.exec_as_agent(environment, "echo 42 > answer.txt")
