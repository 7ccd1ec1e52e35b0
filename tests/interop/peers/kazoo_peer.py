"""Runs kazoo's recipes on command. The protocol is described in ../peer.rs."""

import contextlib
import logging
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from kazoo.client import KazooClient
from kazoo.exceptions import KazooException
from kazoo.version import __version__

# kazoo's class for each recipe, and the `extra_lock_patterns` that make it wait for Curator's names.
RECIPES = {
    "mutex": ("Lock", ["-lock-"]),
    "read": ("ReadLock", ["-__WRIT__"]),
    "write": ("WriteLock", ["-__WRIT__", "-__READ__"]),
}
OUTPUT = threading.Lock()


class Candidate:
    """kazoo's Election, which leads for as long as a function runs, with the verbs of a lock."""

    def __init__(self, election):
        self.election = election
        self.contenders = election.contenders
        self.elected = threading.Semaphore(0)
        self.resigned = threading.Semaphore(0)
        self.term = None

    def lead(self):
        self.elected.release()
        self.resigned.acquire()

    def stand(self):
        with contextlib.suppress(KazooException):  # Its session was killed.
            self.election.run(self.lead)

    def acquire(self):
        self.term = threading.Thread(target=self.stand)
        self.term.start()
        self.elected.acquire()

    def release(self):
        self.resigned.release()
        self.term.join()


class Session:
    def __init__(self):
        self.thread = ThreadPoolExecutor(1)
        self.client = None
        self.identity = None
        self.patterns = False
        self.recipes = {}

    def close(self):
        if self.client:
            self.client.stop()
            self.client.close()

    def answer(self, call, verb, words):
        try:
            reply = f"ok {self.run(verb, words)}"
        except Exception as failure:  # noqa: BLE001 - the test reports it
            reply = f"error {failure!r}"
        with OUTPUT:
            print(call, reply, flush=True)

    def run(self, verb, words):
        if verb == "version":
            return __version__
        if verb == "open":
            servers, root, self.identity, *options = words
            self.patterns = "patterns" in options
            self.client = KazooClient(servers + root, timeout=60)
            return self.client.start(timeout=60)
        recipe = self.recipe(*words)
        if verb == "acquire":
            return recipe.acquire()
        if verb == "try":
            return str(recipe.acquire(blocking=False)).lower()
        if verb == "release":
            return recipe.release()
        if verb == "participants":
            return " ".join(recipe.contenders())
        raise ValueError(verb)

    def recipe(self, kind, path, limit=None, _permits=None):
        if (kind, path) not in self.recipes:
            if kind == "semaphore":
                recipe = self.client.Semaphore(path, self.identity, int(limit))
            elif kind == "latch":
                recipe = Candidate(self.client.Election(path, self.identity))
            else:
                name, patterns = RECIPES[kind]
                make = getattr(self.client, name)
                recipe = make(path, self.identity, extra_lock_patterns=patterns if self.patterns else ())
            self.recipes[kind, path] = recipe
        return self.recipes[kind, path]


def main():
    # The tests cut links on purpose.
    logging.disable(logging.WARNING)
    sessions = {}
    for line in sys.stdin:
        call, name, verb, *words = line.split()
        session = sessions.setdefault(name, Session())
        if verb == "close":
            threading.Thread(target=sessions.pop(name).close).start()
        else:
            session.thread.submit(session.answer, call, verb, words)
    os._exit(0)


main()
