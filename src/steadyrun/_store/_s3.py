"""A run at `s3://bucket/path`: a bucket whose writes can be conditional, and come in parts."""

from __future__ import annotations

import base64
import hashlib
import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from steadyrun._secrets import hide
from steadyrun._store._bucket import Answer, BucketStore
from steadyrun._store._store import Conflict
from steadyrun._threads import in_threads
from steadyrun.errors import FolderError

_LOGIN = re.compile(r"s3://([^/:@]+):([^@]*)@(.*)", re.DOTALL)  # a secret key may hold slashes
# S3 takes 5 GiB in one request, or up to 10,000 parts of 5 MiB to 5 GiB.
_WHOLE, _PART, _MOST_PARTS = 96 * 2**20, 32 * 2**20, 10_000
_PASSING = {"RequestTimeout", "BadDigest", "IncompleteBody", "XAmzContentSHA256Mismatch"}


class S3Store(BucketStore):
    _advice = (
        "Check the network, the bucket's name, the AWS credentials and, for a server other than "
        "Amazon's, AWS_ENDPOINT_URL."
    )

    def __init__(self, address: str) -> None:
        login = {}
        if given := _LOGIN.fullmatch(address):
            hide(address)  # so that it is known wherever it turns up
            address, login = f"s3://{given[3]}", {"key": given[1], "secret": unquote(given[2])}
        # The retries of botocore and s3fs multiply to minutes, and still miss a body that is cut.
        config: dict[str, Any] = {"retries": {"total_max_attempts": 1}, "max_pool_connections": 16}
        # `_checked` stands in for these two hashes, which not every server looks at.
        config["request_checksum_calculation"] = "when_required"
        config["s3"] = {"payload_signing_enabled": False}
        super().__init__(address, config_kwargs=config, **login)
        self._fs.retries = 1
        self._bucket, _, path = self._root.partition("/")
        self._prefix = path and f"{path}/"
        self._has_conditions = True

    def _call(self, method: str, name: str | None = None, **fields: Any) -> Answer:
        key = {} if name is None else {"Key": self._prefix + name}
        answer: Answer = self._fs.call_s3(method, Bucket=self._bucket, **key, **fields)
        return answer

    def _listing(self) -> dict[str, Answer]:
        found = {
            f"{self._bucket}/{each['Key']}": {"type": "file", "size": each["Size"], **each}
            for each in self._pages("list_objects_v2", "Contents", "ContinuationToken")
        }
        # With nothing beneath it, it may be an object itself.
        return found or (
            self._try(lambda: self._fs.find(self._root, detail=True)) if self._prefix else {}
        )

    def _pages(self, method: str, items: str, *markers: str) -> Iterator[Answer]:
        """S3 lists at most 1,000 things at a time."""
        after: dict[str, str] = {}
        while True:
            page = self._try(lambda: self._call(method, Prefix=self._prefix, **after))  # noqa: B023
            yield from page.get(items, ())
            before, after = after, {m: page[f"Next{m}"] for m in markers if page.get(f"Next{m}")}
            if not page.get("IsTruncated") or after in ({}, before):
                return

    def _info(self, name: str) -> Answer:
        def ask() -> Answer:
            with suppress(FileNotFoundError):
                head = self._call("head_object", name)
                return {"size": head["ContentLength"], **head}
            return {}

        return self._try(ask)

    def _download(self, name: str, path: Path) -> float:
        modified: float = self._call("head_object", name)["LastModified"].timestamp()
        # In parts, an object that is replaced meanwhile would arrive as a mixture.
        self._fs.get_file(self._key(name), str(path), max_concurrency=1)
        return modified

    def _read(self, name: str, start: int, end: int, take: Callable[[bytes], object]) -> None:
        from fsspec.asyn import sync  # type: ignore[import-untyped]

        async def pour(body: Any) -> None:
            """As it comes, while it is in the processor's cache."""
            try:
                while chunk := await body.read(2**20):
                    take(chunk)
            finally:
                body.close()

        try:
            answer = self._call("get_object", name, Range=f"bytes={start}-{end - 1}")
        except OSError as error:
            if _answer(error)[0] != 416:  # which says that the object ends before `start`
                raise
        else:
            sync(self._fs.loop, pour, answer["Body"])

    def write(self, name: str, source: Path, replacing: str | None) -> str:
        if self._has_conditions:
            condition = {"IfNoneMatch": "*"} if replacing is None else {"IfMatch": replacing}
            try:
                return self._upload(name, source, **condition)
            except FolderError as error:
                status, code = _answer(error)
                if code == "NoSuchKey":
                    raise Conflict(name) from error
                if status != 501:
                    raise
                self._has_conditions = False  # as on some other makers' servers
        if self.version(name) != replacing:
            raise Conflict(name)
        return self._upload(name, source)

    def _upload(self, name: str, source: Path, **condition: str) -> str:
        def call(method: str, **fields: Any) -> Answer:
            return self._try(lambda: self._call(method, name, **fields))

        if (size := source.stat().st_size) <= _WHOLE:
            return str(call("put_object", **_checked(source.read_bytes()), **condition)["ETag"])
        part = max(_PART, math.ceil(size / _MOST_PARTS))
        upload = {"UploadId": call("create_multipart_upload")["UploadId"]}

        def send(index: int) -> Answer:
            with open(source, "rb") as stream:
                stream.seek(index * part)
                body = _checked(stream.read(part))
            sent = call("upload_part", PartNumber=index + 1, **body, **upload)
            return {"PartNumber": index + 1, "ETag": sent["ETag"]}

        try:
            parts = {"Parts": in_threads(send, range(math.ceil(size / part)))}
            done = call("complete_multipart_upload", MultipartUpload=parts, **upload, **condition)
        except Exception:
            with suppress(Exception):  # or else `clear_unfinished` finds it
                self._call("abort_multipart_upload", name, **upload)
            raise
        return str(done["ETag"])

    def clear_unfinished(self, is_ours: Callable[[str], bool]) -> None:
        def abort(name: str, upload: str) -> None:
            with suppress(FileNotFoundError):
                self._call("abort_multipart_upload", name, UploadId=upload)

        for each in [
            *self._pages("list_multipart_uploads", "Uploads", "KeyMarker", "UploadIdMarker")
        ]:
            name = each["Key"].removeprefix(self._prefix)
            if each["Key"].startswith(self._prefix) and is_ours(name):
                self._try(lambda: abort(name, each["UploadId"]))  # noqa: B023

    def _is_conflict(self, error: Exception) -> bool:
        return _answer(error)[0] == 412

    def _may_pass(self, error: Exception) -> bool:
        from botocore import exceptions  # type: ignore[import-untyped]

        status, code = _answer(error)
        if status is not None:  # 409 is for two conditional writes at once
            return (
                status in (408, 409, 429) or (status >= 500 and status != 501) or code in _PASSING
            )
        lasting = exceptions.NoCredentialsError, exceptions.ParamValidationError
        return not isinstance(error, lasting) and super()._may_pass(error)


def _checked(data: bytes) -> dict[str, Any]:
    """A body, which the server refuses if it has changed on the way."""
    checksum = hashlib.md5(data, usedforsecurity=False).digest()
    return {"Body": data, "ContentMD5": base64.b64encode(checksum).decode()}


def _answer(error: BaseException | None) -> tuple[int | None, str | None]:
    """The status and the code of the server's answer, if `error` comes from one."""
    while error is not None:
        if isinstance(answer := getattr(error, "response", None), dict):
            status = answer.get("ResponseMetadata", {}).get("HTTPStatusCode")
            return status, answer.get("Error", {}).get("Code")
        error = error.__cause__
    return None, None
