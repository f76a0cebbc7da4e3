"""Enough of the Hub, on loopback, for the real huggingface_hub client."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

TOKEN = "hf_stand_in_secret"
SIGNATURE = "signature=stand_in_secret"  # of an upload address
REPO = r"(?P<repo>[^/]+/[^/]+)"
LFS_SUFFIXES = (".safetensors", ".bin", ".npy", ".parquet", ".tar")  # as in a new repository's .gitattributes
API = rf"/api/(?:models|datasets)/{REPO}"


@dataclass
class Repository:
    files: dict = field(default_factory=dict)
    private: bool = False
    writable: bool = True
    commits: int = 0
    branches: dict = field(default_factory=dict)  # name: files

    def at(self, revision):
        """The files of a branch or commit, and the commit's id."""
        for name, files in {"main": self.files, **self.branches}.items():
            sha = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
            if revision in (name, sha):
                return files, sha
        return None, None


class HubStandIn(ThreadingHTTPServer):
    """One for a whole process, because the client reads its address once."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        self.lfs_objects = {}  # by SHA-256
        self.faults = {}  # part of a path: the statuses (or "hang", or "html" for a proxy's 502) of its next requests
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    @contextmanager
    def emptied(self):
        self.repositories, self.lfs_objects, self.faults, self.closing = {}, {}, {}, threading.Event()
        try:
            yield
        finally:
            self.closing.set()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = unquote(urlsplit(self.path).path)
        for part, faults in self.server.faults.items():
            if part in path and faults:
                return self.fail(faults.pop(0))
        for pattern, answer in ROUTES:
            if match := re.fullmatch(pattern, path):
                arguments = match.groupdict()
                if "repo" in arguments:
                    self.name = arguments.pop("repo")
                    self.repository = self.server.repositories.get(self.name)
                    if self.repository is None:
                        return self.missing("RepoNotFound")
                    self.files, self.sha = self.repository.at(arguments.pop("revision", None) or "main")
                    if self.files is None:
                        return self.missing("RevisionNotFound")
                return answer(self, **arguments)
        self.missing("EntryNotFound")

    do_POST = do_PUT = do_HEAD = do_GET

    def fail(self, fault):
        if fault == "hang":
            self.server.closing.wait()
        elif fault == "html":
            self.reply(b"<html><h1>502 Bad Gateway</h1></html>", 502, {"Content-Type": "text/html"})
        else:
            self.reply({"error": "broken"}, fault)

    def reply(self, content, status=200, headers=None):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def missing(self, code):
        self.reply({"error": code}, 404, {"X-Error-Code": code})

    def create(self):
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.reply({"error": "Invalid credentials"}, 401)
        asked = json.loads(self.body)
        name = f"{asked.get('organization') or 'me'}/{asked['name']}"
        status = 409 if name in self.server.repositories else 200
        private = asked.get("private") or asked.get("visibility") == "private"
        self.server.repositories.setdefault(name, Repository(private=private))
        self.reply({"url": f"{self.server.url}/{name}"}, status)

    def check_write(self):
        self.reply({}, 200 if self.repository.writable else 403)

    def preupload(self):
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {path: "lfs" if path.endswith(LFS_SUFFIXES) else "regular" for path in paths}
        self.reply({"files": [{"path": path, "uploadMode": modes[path], "shouldIgnore": False} for path in paths]})

    def lfs_batch(self):
        objects = json.loads(self.body)["objects"]
        for asked in objects:
            if asked["oid"] not in self.server.lfs_objects:
                asked["actions"] = {"upload": {"href": f"{self.server.url}/storage/{asked['oid']}?{SIGNATURE}"}}
        self.reply({"objects": objects})

    def store(self, oid):
        if hashlib.sha256(self.body).hexdigest() != oid or "Authorization" in self.headers:
            return self.reply({"error": "Storage takes the announced content, and no token"}, 400)
        self.server.lfs_objects[oid] = self.body
        self.reply({})

    def commit(self):
        for line in map(json.loads, self.body.splitlines()):
            path = line["value"].get("path")
            if line["key"] == "file":
                self.files[path] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "lfsFile":
                self.files[path] = self.server.lfs_objects[line["value"]["oid"]]
            elif line["key"] in ("deletedFile", "deletedFolder"):
                for name in [name for name in self.files if name == path or name.startswith(path.rstrip("/") + "/")]:
                    del self.files[name]
        self.repository.commits += 1
        self.reply({"commitUrl": f"{self.server.url}/{self.name}/commit/{self.sha}", "commitOid": self.sha})

    def info(self):
        self.reply({"id": self.name, "sha": self.sha, "siblings": [{"rfilename": name} for name in self.files]})

    def entries(self):
        folders = {name[: slash.start()] for name in self.files for slash in re.finditer("/", name)}
        entries = [{"type": "directory", "path": name, "oid": self.sha} for name in sorted(folders)]
        return entries + [
            {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
            for name, content in self.files.items()
        ]

    def tree(self, folder):
        prefix = f"{folder}/" if folder else ""
        recursive = "recursive=true" in self.path.lower()
        inside = [entry for entry in self.entries() if entry["path"].startswith(prefix)]
        if folder and not inside:
            return self.missing("EntryNotFound")
        self.reply([entry for entry in inside if recursive or "/" not in entry["path"][len(prefix) :]])

    def paths_info(self):
        asked = parse_qs(self.body.decode()).get("paths", [])
        self.reply([entry for entry in self.entries() if entry["path"] in asked])

    def download(self, file):
        if file not in self.files:
            return self.missing("EntryNotFound")
        content = self.files[file]
        headers = {"X-Repo-Commit": self.sha, "ETag": f'"{hashlib.sha1(content).hexdigest()}"'}
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            return self.reply(content[int(span[1]) : int(span[2] or len(content)) + 1], 206, headers)
        self.reply(content, 200, headers)


ROUTES = [
    ("/api/repos/create", _Handler.create),
    ("/api/validate-yaml", lambda handler: handler.reply({})),
    (rf"{API}/auth-check/write", _Handler.check_write),
    (rf"{API}/preupload/(?P<revision>[^/]+)", _Handler.preupload),
    (rf"(?:/datasets)?/{REPO}\.git/info/lfs/objects/batch", _Handler.lfs_batch),
    (r"/storage/(?P<oid>\w+)", _Handler.store),
    (rf"{API}/commit/(?P<revision>[^/]+)", _Handler.commit),
    (rf"{API}/paths-info/(?P<revision>[^/]+)", _Handler.paths_info),
    (rf"{API}/tree/(?P<revision>[^/]+)(?:/(?P<folder>.*))?", _Handler.tree),
    (rf"{API}(?:/revision/(?P<revision>[^/]+))?", _Handler.info),
    (rf"(?:/datasets)?/{REPO}/resolve/(?P<revision>[^/]+)/(?P<file>.+)", _Handler.download),
]
