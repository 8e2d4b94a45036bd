"""A Harbor environment that runs nothing, and gives each trial the next line of a file as its reward.

Harbor's own Python imports this. A task's file `rewards` names the file.
"""

from pathlib import Path

from harbor.environments.base import BaseEnvironment, ExecResult


class Scripted(BaseEnvironment):
    @staticmethod
    def type():
        return "scripted"

    def _validate_definition(self):
        pass

    async def _nothing(self, *args, **options):
        pass

    start = stop = upload_file = upload_dir = download_file = _nothing

    async def exec(self, command, *args, **options):
        return ExecResult(stdout="", stderr="", return_code=0)

    async def download_dir(self, source_dir, target_dir):
        if str(source_dir).endswith("verifier"):
            rewards = Path((self.environment_dir.parent / "rewards").read_text())
            reward, _, rest = rewards.read_text().partition("\n")
            rewards.write_text(rest)
            if reward != "none":
                Path(target_dir, "reward.txt").write_text(reward)
