"""Takes Codex CLI and Claude Code through a tool call, an image, and an overflow of the context.

    npm install --prefix /tmp/agents @openai/codex @anthropic-ai/claude-code
    python -m benchmarks.agents SmolLM2.gguf /tmp/agents/node_modules/.bin

The server is the real one, and a script gives the replies. The GGUF lends its tokenizer and its
template, which must be ChatML. Everything runs in a network namespace that has only loopback, and
each client gets an empty home folder. It needs Linux, `unshare`, `ip` and git.
"""

import argparse
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
from PIL import Image

from benchmarks.agents.clients import CLIENTS, URL, Client
from benchmarks.agents.engine import IMAGE, SUMMARY, Script

_NAMESPACE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]


@contextmanager
def _serving(gguf: Path, folder: Path, task: str) -> Iterator[Path]:
    """Yields its log."""
    log = folder / "server.log"
    command = [sys.executable, "-m", "benchmarks.agents.server", gguf, folder, task]
    with log.open("w") as file, subprocess.Popen(command, stderr=file) as server:
        try:
            while not _is_ready():
                if server.poll() is not None or " failed: " in log.read_text():
                    raise RuntimeError(log.read_text())
                time.sleep(0.2)
            yield log
        finally:
            server.terminate()


def _is_ready() -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"{URL}/health", trust_env=False).status_code == 200
    return False


class Conversation:
    def __init__(self, program: Path, client: Client, folder: Path) -> None:
        self.work, home = folder / "work", folder / "home"
        self._command, self._client, self._started = [str(program)], client, False
        self._environment = client.environment | {"HOME": str(home), "PATH": os.defpath}
        home.mkdir()
        for name, text in client.files.items():
            (home / name).parent.mkdir(exist_ok=True)
            (home / name).write_text(text)
        subprocess.run(["git", "init", "--quiet", self.work], check=True)

    def say(self, *arguments: str) -> str:
        """The client's answer to the user, or its error."""
        flags = self._client.later_turn if self._started else self._client.first_turn
        self._started = True
        done = subprocess.run(
            [*self._command, *flags, *arguments],
            cwd=self.work,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=600,
        )
        return done.stdout.strip() or done.stderr[-500:].strip()


def _checks(program: Path, gguf: Path, task: str, folder: Path) -> Iterator[tuple[str, bool, str]]:
    """What was tried, whether it worked, and what the client said."""
    client, script = CLIENTS[program.name], Script(folder)
    talk = Conversation(program, client, folder)
    (note := talk.work / "note.txt").write_text("KilnNote")
    Image.new("RGB", (64, 64), "red").save(picture := talk.work / "picture.png")
    Image.new("RGB", (64, 64), "red").save(paper := talk.work / "paper.pdf")
    pages = [talk.work / f"page{number}.txt" for number in range(client.pages)]
    for number, page in enumerate(pages):
        # Digits take more tokens than a client expects, so it cannot compact in time.
        page.write_text("\n".join(str((number + line + 2) ** 60)[:50] for line in range(28)))
    script.set([])
    with _serving(gguf, folder, task) as log:
        script.set([client.read_text(note), "It is a note."])
        said = talk.say("Read the note.")
        yield "tool", said == "It is a note." and "KilnNote" in script.prompts()[-1], said

        call, sign = client.indirect
        script.set([call, "That worked."])
        said = talk.say("Use another tool.")
        yield "indirect", said == "That worked." and sign in script.prompts()[-1], said

        script.set([client.read_image(picture), "It is a picture."])
        said, sign = talk.say("Look at it."), IMAGE if task == "vision" else "An image is left out"
        yield "image", said == "It is a picture." and sign in script.prompts()[-1], said

        script.set([client.read_image(paper), "It is a paper."])
        said = talk.say("Open the PDF.")
        yield "PDF", said == "It is a paper.", said

        # The server may refuse the user's own file, but not the turn after it.
        for file in (picture, paper):
            script.set([])
            talk.say(*client.attach(file))
            script.set(["Very well."])
            said = talk.say("Never mind.")
            yield f"own {file.suffix}", said == "Very well.", said

        calls = list(map(client.read_text, pages))
        script.set(["\n".join(calls[:10]), "\n".join(calls[10:]), "They are pages."])
        said = talk.say("Read the pages.")
        overflowed = "context_length_exceeded" in log.read_text()
        compacted = SUMMARY in script.prompts()[-1]
        yield "overflow", said == "They are pages." and overflowed and compacted, said


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf", type=Path)
    parser.add_argument("programs", type=Path, help="the folder with codex and claude")
    parser.add_argument("--clients", nargs="+", choices=CLIENTS, default=list(CLIENTS))
    parser.add_argument(
        "--tasks", nargs="+", choices=("chat", "vision"), default=["chat", "vision"]
    )
    parser.add_argument("--keep", type=Path, help="gets each run's server log and last prompts")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    asked = parser.parse_args()
    if not asked.inside:
        return subprocess.call(
            [*_NAMESPACE, sys.executable, "-m", __package__, "--inside", *sys.argv[1:]]
        )
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("The network namespace has more than loopback, so no client was started.")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    failures = 0
    for name in asked.clients:
        for task in asked.tasks:
            with tempfile.TemporaryDirectory() as folder:
                program = asked.programs.absolute() / name
                for check, worked, said in _checks(program, asked.gguf, task, Path(folder)):
                    print(
                        f"{name:7} {task:7} {check:9} {'ok' if worked else 'FAILED':7} {said}",
                        flush=True,
                    )
                    failures += not worked
                if asked.keep:
                    shutil.copytree(folder, asked.keep / f"{name}-{task}", symlinks=True)
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main())
