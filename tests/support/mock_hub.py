"""A mock Hugging Face Hub on loopback, with one repository."""

import hashlib
import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

REPOSITORY_ID = "acme/tiny-bert"
FORMER_ID = "tiny-bert-former"


class MockHub(ThreadingHTTPServer):
    """Serves the files of the directory `checkpoint` as `REPOSITORY_ID`, to which `FORMER_ID` redirects.

    `intercept` maps a request's path to None, or to the status and headers of an error response. `downloads` lists the
    names of the files that were downloaded.
    """

    def __init__(self, checkpoint):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {path.name: path.read_bytes() for path in checkpoint.iterdir()}
        self.commit = "a" * 40
        self.intercept = lambda path: None
        self.downloads = []
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def build_response(self, path):
        if error := self.intercept(path):
            return *error, b""
        if f"/{FORMER_ID}" in path:
            return 307, {"Location": path.replace(FORMER_ID, REPOSITORY_ID)}, b""
        if REPOSITORY_ID not in path:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        if "/resolve/" in path:
            commit, filename = path.split("/")[-2:]
            content = self.files[filename]
            return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(content).hexdigest()}, content
        if "/tree/" in path:
            tree = [{"type": "file", "path": name, "size": len(data), "oid": name} for name, data in self.files.items()]
            return 200, {}, json.dumps(tree).encode()
        siblings = [{"rfilename": name, "size": len(content)} for name, content in self.files.items()]
        commit = path.partition("/revision/")[2] or self.commit
        return 200, {}, json.dumps({"id": REPOSITORY_ID, "sha": commit, "siblings": siblings}).encode()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        status, headers, content = self.server.build_response(path)
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            if "/resolve/" in path:
                self.server.downloads.append(path.rpartition("/")[2])
            with suppress(BrokenPipeError):  # the client has timed out
                self.wfile.write(content)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass
