"""Uploading one object to S3 with many parts in flight. s3fs's own files send one at a time."""

from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from quantkeep.container import remote
from quantkeep.container.threads import Pool, copy_bytes

_FLYING_BYTES = 256 << 20


def takes_parts(path: Any) -> bool:
    return remote.is_remote(path) and path.protocol in ("s3", "s3a")


class Multipart:
    """Is written in order from ``start`` on, and the bytes before that last, as a header is.

    Nothing shows until ``commit``. An object of one part is sent only then, in one request.
    """

    def __init__(self, path: Any, size: int, start: int = 0) -> None:
        self._fs, self._path, self._size = path.fs, path.path, size
        self._part = remote.part_size(size)
        self._opening = max(1, -(-start // self._part))
        """How many parts wait for the first bytes."""
        self._filling: dict[int, bytearray] = {}
        self._flying: deque[tuple[Future[None], bytearray]] = deque()
        self._most = max(2, _FLYING_BYTES // self._part)
        self._pool = Pool(self._most, "upload")
        self._sent: dict[int, dict[str, Any]] = {}
        self._upload: dict[str, str] = {}

    def __enter__(self) -> "Multipart":
        if self._size > self._part:
            bucket, key, _ = self._fs.split_path(self._path)
            made = self._fs.call_s3("create_multipart_upload", Bucket=bucket, Key=key)
            self._upload = {"Bucket": bucket, "Key": key, "UploadId": made["UploadId"]}
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        is_whole = False
        try:
            if kind is None and self._upload:
                for number in [*self._filling]:
                    self._send(number)
                while self._flying:
                    self._flying.popleft()[0].result()
            is_whole = kind is None
        finally:
            self._pool.shutdown(cancel_futures=True)
            if not is_whole:
                with suppress(Exception):
                    self.discard()

    def write_at(self, data: memoryview, offset: int) -> None:
        while len(data):
            number, at = divmod(offset, self._part)
            if number not in self._filling:
                self._filling[number] = self._buffer(min(self._part, self._size - offset + at))
            buffer = memoryview(self._filling[number])
            count = min(len(data), len(buffer) - at)
            copy_bytes(buffer[at : at + count], data[:count])
            data, offset = data[count:], offset + count
            if at + count == len(buffer) and number >= self._opening:
                self._send(number)

    def _buffer(self, size: int) -> bytearray:
        if self._flying and (len(self._flying) >= self._most or self._flying[0][0].done()):
            sending, buffer = self._flying.popleft()
            sending.result()
            if len(buffer) == size:
                return buffer
        return bytearray(size)

    def _send(self, number: int) -> None:
        def send() -> None:
            part = {"PartNumber": number + 1}
            reply = self._fs.call_s3("upload_part", Body=buffer, **part, **self._upload)
            self._sent[number] = part | {
                k: reply[k] for k in ("ETag", "ChecksumSHA256") if k in reply
            }

        buffer = self._filling.pop(number)
        self._flying.append((self._pool.submit(send), buffer))

    def commit(self) -> None:
        if self._upload:
            parts = {"Parts": [self._sent[number] for number in sorted(self._sent)]}
            self._fs.call_s3("complete_multipart_upload", MultipartUpload=parts, **self._upload)
            self._upload = {}
        else:
            self._fs.pipe_file(self._path, bytes(self._filling.pop(0, b"")))
        self._fs.invalidate_cache(self._path)

    def discard(self) -> None:
        if self._upload:
            self._fs.call_s3("abort_multipart_upload", **self._upload)
