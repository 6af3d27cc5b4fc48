"""Just enough of S3 to time its clients: one bucket on loopback, and a delay for each request.

A real server hashes and compresses what it gets, on the cores that the client needs. The time would
then be that server's. This one only moves bytes between sockets and files.
"""

import re
import secrets
import socket
import sys
import time
from contextlib import suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

DELAY = 0.03


class Object(NamedTuple):
    parts: list[tuple[Path, int]]
    tag: str
    made: float

    @property
    def size(self):
        return sum(size for _, size in self.parts)


def xml(root, *children, **fields):
    inside = "".join([*(f"<{k}>{v}</{k}>" for k, v in fields.items()), *children])
    return f"<{root}>{inside}</{root}>"


def listing(prefix, delimiter):
    files, folders = [], set()
    for key, found in sorted(OBJECTS.copy().items()):
        if not key.startswith(prefix):
            continue
        if delimiter and "/" in (rest := key.removeprefix(prefix)):
            folders.add(xml("CommonPrefixes", Prefix=f"{prefix}{rest.split('/')[0]}/"))
        else:
            made = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(found.made))
            fields = {"Size": found.size, "ETag": found.tag, "LastModified": made}
            files.append(xml("Contents", Key=key, **fields))
    return xml("ListBucketResult", *files, *folders, KeyCount=len(files) + len(folders))


OBJECTS, UPLOADS = {}, {}


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def handle(self):
        with suppress(ConnectionError):  # s3fs asks for a whole object, and then hangs up.
            super().handle()

    def parse_request(self):
        time.sleep(DELAY)
        is_valid = super().parse_request()
        url = urlsplit(self.path)
        self.key = unquote(url.path).removeprefix("/bucket").removeprefix("/")
        self.query = dict(parse_qsl(url.query, keep_blank_values=True))
        self.length = int(self.headers.get("Content-Length", 0))
        return is_valid

    def log_message(self, *arguments):
        pass

    def reply(self, status=200, text="", headers=()):
        self.send_response(status)
        for name, value in ({"Content-Length": len(text)} | dict(headers)).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text.encode() if self.command != "HEAD" else b"")

    def publish(self, parts):
        made = OBJECTS[self.key] = Object(parts, f'"{secrets.token_hex(16)}"', time.time())
        self.reply(text=xml("Result", ETag=made.tag), headers={"ETag": made.tag})

    def do_PUT(self):
        path, buffer = self.server.folder / secrets.token_hex(8), memoryview(bytearray(1 << 20))
        with path.open("wb", buffering=0) as file:
            for at in range(0, self.length, len(buffer)):
                file.write(buffer[: self.rfile.readinto(buffer[: self.length - at])])
        if "uploadId" in self.query:
            UPLOADS[self.query["uploadId"]][int(self.query["partNumber"])] = path, self.length
            self.reply(headers={"ETag": f'"{path.name}"'})
        elif source := self.headers.get("x-amz-copy-source"):
            self.publish(OBJECTS[unquote(source).partition("bucket/")[2]].parts)
        else:
            self.publish([(path, self.length)])

    def do_POST(self):
        body = self.rfile.read(self.length).decode()
        if "uploads" in self.query:
            UPLOADS[name := secrets.token_hex(8)] = {}
            self.reply(text=xml("Result", UploadId=name))
        elif "delete" in self.query:
            for key in re.findall("<Key>(.*?)</Key>", body):
                OBJECTS.pop(key, None)
            self.reply(text=xml("Result"))
        else:
            self.publish([part for _, part in sorted(UPLOADS.pop(self.query["uploadId"]).items())])

    def do_DELETE(self):
        if "uploadId" not in self.query:
            OBJECTS.pop(self.key, None)
        self.reply(204)

    def do_GET(self):
        if not self.key:
            self.reply(text=listing(self.query.get("prefix", ""), self.query.get("delimiter")))
        elif found := OBJECTS.get(self.key):
            self.send_object(found)
        else:
            self.reply(404, xml("Error", Code="NoSuchKey", Message="No such key"))

    do_HEAD = do_GET

    def send_object(self, found):
        first, last = self.headers.get("Range", "0-").removeprefix("bytes=").split("-")
        start, end = int(first), min(int(last or found.size) + 1, found.size)
        headers = {"ETag": found.tag, "Last-Modified": formatdate(found.made, usegmt=True)}
        status = 206 if "Range" in self.headers else 200
        self.reply(status, headers=headers | {"Content-Length": end - start})
        for path, size in found.parts if self.command == "GET" else ():
            if (count := min(end, size) - max(start, 0)) > 0:
                with path.open("rb") as file:
                    self.connection.sendfile(file, max(start, 0), count)
            start, end = start - size, end - size


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False)
    server.socket, server.folder = socket.socket(fileno=int(sys.argv[1])), Path(sys.argv[2])
    server.serve_forever()
