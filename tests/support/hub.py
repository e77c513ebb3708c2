"""As much of the Hugging Face hub as its own client needs to upload and to download, on loopback."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "made-up"


class Hub(BaseHTTPRequestHandler):
    """It holds one repository. `server.commits` has each commit's files, by its hash, oldest first."""

    def log_message(self, *_):
        pass

    def answer(self, value, status=200, **headers):
        body = value if isinstance(value, bytes) else json.dumps(value).encode()
        self.send_response(status)
        for name, text in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(text))
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    def body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def do_PUT(self):
        self.server.large[self.path.rpartition("/")[2]] = self.body()
        self.answer(b"")

    def do_POST(self):
        hub, body = self.server, self.body()
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.answer({"error": "Invalid credentials"}, 401)
        elif self.path == "/api/repos/create":
            asked = json.loads(body)
            hub.private = (
                hub.private
                if hub.commits
                else bool(asked.get("private") or asked.get("visibility") == "private")
            )
            self.answer({"url": f"{hub.url}/{asked['organization']}/{asked['name']}"})
        elif "/preupload/" in self.path:
            modes = {
                f["path"]: "lfs" if f["path"].endswith(".bin") else "regular"
                for f in json.loads(body)["files"]
            }
            self.answer(
                {"files": [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in modes.items()]}
            )
        elif self.path.endswith("/objects/batch"):
            objects = json.loads(body)["objects"]
            self.answer(
                {
                    "objects": [
                        o | {"actions": {"upload": {"href": f"{hub.url}/lfs/{o['oid']}"}}} for o in objects
                    ]
                }
            )
        elif "/commit/" in self.path:
            files, sha = dict([{}, *hub.commits.values()][-1]), hashlib.sha1(body).hexdigest()
            for change in map(json.loads, body.splitlines()[1:]):
                value = change["value"]
                if change["key"] == "deletedFile":
                    del files[value["path"]]
                elif "oid" in value:
                    files[value["path"]] = hub.large[value["oid"]]
                else:
                    files[value["path"]] = base64.b64decode(value["content"])
            hub.commits[sha] = files
            self.answer({"commitOid": sha, "commitUrl": f"{hub.url}/owner/name/commit/{sha}"})
        else:
            self.answer({})

    def do_GET(self):
        commits, path = self.server.commits, unquote(urlsplit(self.path).path)
        kind, revision, name = re.search(r"(?:/(resolve|revision|tree)/(\w+)/?(.*))?$", path).groups()
        sha = next(reversed(commits), "") if revision in (None, "main") else revision
        files = commits.get(sha, {})
        if path.startswith("/api/models/"):
            self.server.listings.append(path)
        if kind == "resolve":
            self.server.fetched.append(name)
            self.answer(files[name], **{"ETag": hashlib.sha1(files[name]).hexdigest(), "X-Repo-Commit": sha})
        elif kind == "tree":
            self.answer(
                [
                    {"type": "file", "path": p, "size": len(b), "oid": hashlib.sha1(b).hexdigest()}
                    for p, b in files.items()
                ]
            )
        else:
            siblings = [{"rfilename": name} for name in files]
            self.answer(
                {"id": "owner/name", "sha": sha, "private": self.server.private, "siblings": siblings}
            )

    do_HEAD = do_GET


@contextmanager
def imitation_hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.commits, server.large, server.fetched, server.private = {}, {}, [], False
        server.listings = []
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()
