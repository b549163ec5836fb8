"""As much of the Hugging Face Hub as `hf upload` and `load_dataset` need, for one repository on 127.0.0.1."""

import base64
import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "1" * 40


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def reply(self, content, status=200, **headers):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        headers |= {"Content-Length": len(body), "ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": COMMIT}
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def not_found(self):
        self.reply({}, 404, **{"X-Error-Code": "EntryNotFound"})

    def entries(self):
        files = self.server.files
        folders = {name.rpartition("/")[0] for name in files} - {""}
        listed = [{"type": "file", "path": name, "size": len(files[name]), "oid": COMMIT} for name in files]
        return listed + [{"type": "directory", "path": name, "oid": COMMIT} for name in folders]

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        hub = self.server
        if self.path == "/api/repos/create":
            hub.created = json.loads(body)
            hub.repository = f"{hub.created['organization']}/{hub.created['name']}"
            self.reply({"url": f"{hub.url}/datasets/{hub.repository}"})
        elif "/preupload/" in self.path:
            how = {"uploadMode": "regular", "shouldIgnore": False}
            self.reply({"files": [file | how for file in json.loads(body)["files"]]})
        elif "/commit/" in self.path:
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    hub.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            self.reply({"commitUrl": f"{hub.url}/datasets/{hub.repository}/commit/{COMMIT}", "commitOid": COMMIT})
        elif "/paths-info/" in self.path:
            wanted = parse_qs(body.decode())["paths"]
            self.reply([entry for entry in self.entries() if entry["path"] in wanted])
        else:
            self.reply({})

    def do_GET(self):
        hub = self.server
        _, is_known, rest = unquote(urlsplit(self.path).path).partition(f"/datasets/{hub.repository}")
        _, action, _, name = [*rest.split("/", 3), "", "", ""][:4]
        if not is_known or (action == "resolve" and name not in hub.files):
            self.not_found()
        elif action == "resolve":
            self.reply(hub.files[name])
        elif action == "tree":
            self.reply([entry for entry in self.entries() if entry["path"].rpartition("/")[0] == name])
        else:
            self.reply({"id": hub.repository, "sha": COMMIT, "siblings": [{"rfilename": one} for one in hub.files]})

    do_HEAD = do_GET


@contextmanager
def local_hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.url, hub.files, hub.repository = f"http://127.0.0.1:{hub.server_port}", {}, None
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
