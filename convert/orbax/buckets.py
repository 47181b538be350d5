"""A converted checkpoint in object storage. Its small files are copied here, and its arrays are read where they lie."""

import hashlib
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore

from convert.config.json_object import JsonObject
from convert.config.model import ModelConfig
from convert.errors import CheckpointError
from convert.hf.bundled import BUNDLED
from convert.io.files import cache_folder
from convert.io.staging import writing_to
from convert.orbax.reading import (
    MANIFEST_FILE,
    OrbaxWeights,
    StoredArray,
    file_checksum,
    read_manifest,
    tensor_names,
)
from convert.tensors.specs import Index

_REQUESTS = 32
# TensorStore's own settings would keep trying an address that is down for a quarter of an hour.
_RETRIES = {"max_retries": 6, "initial_delay": "0.25s", "max_delay": "8s"}


def kvstore_spec(url: str) -> dict[str, Any]:
    """The endpoint comes only from the environment, so that no adapter's manifest can send credentials elsewhere."""
    scheme, _, rest = url.partition("://")
    (bucket, _, path), variable = rest.partition("/"), os.environ.get
    place = {"bucket": bucket, "path": f"{path.strip('/')}/".lstrip("/")}
    if scheme == "s3":
        endpoint = variable("AWS_ENDPOINT_URL_S3") or variable("AWS_ENDPOINT_URL")
        anonymous = variable("AWS_NO_SIGN_REQUEST", "").lower() in ("1", "true", "yes")
    elif emulator := variable("STORAGE_EMULATOR_HOST"):
        # Objects are fetched as from S3. Unlike Google's driver, that one can be told to look for no credentials.
        endpoint, anonymous = emulator if "://" in emulator else f"http://{emulator}", True
    else:
        return {"driver": "gcs", **place, "gcs_request_retries": _RETRIES}
    settings = {
        "endpoint": endpoint and endpoint.rstrip("/"),
        "aws_region": variable("AWS_REGION") or (endpoint and "us-east-1"),
        "aws_credentials": anonymous and {"type": "anonymous"},
    }
    return {"driver": "s3", **place, "s3_request_retries": _RETRIES} | {key: x for key, x in settings.items() if x}


class Bucket:
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        try:
            self.store = tensorstore.KvStore.open(kvstore_spec(url)).result()
        except ValueError as error:
            raise _unreadable(self.url, error) from error
        manifest = self._read(MANIFEST_FILE)
        self.folder = cache_folder() / "buckets" / hashlib.sha256(manifest).hexdigest()
        """Has the small files. It is named by the manifest, which has the checksum of each."""
        self._keep(MANIFEST_FILE, manifest)
        self._copy(r"\w[\w.-]*")

    def with_bundled(self) -> Path:
        """The folder, once it also has any draft that came with the model."""
        self._copy(rf"{BUNDLED}/\w[\w.-]*")
        return self.folder

    def _copy(self, pattern: str) -> None:
        recorded = read_manifest(self.folder).section("checksums")
        for name in filter(re.compile(pattern).fullmatch, recorded):
            if file_checksum(self.folder / name) != recorded.get(name):
                if hashlib.sha256(contents := self._read(name)).hexdigest() != recorded.get(name):
                    raise CheckpointError(f"{self.url}/{name} is not the file that was converted. Upload that again.")
                self._keep(name, contents)

    def _read(self, name: str) -> bytes:
        try:
            found = self.store.read(name).result()
        except ValueError as error:
            raise _unreadable(f"{self.url}/{name}", error) from error
        if found.state != "value":
            raise CheckpointError(
                f"There is no {self.url}/{name}. A bucket must hold the whole of a folder that `convert` wrote."
            )
        return found.value

    def _keep(self, name: str, contents: bytes) -> None:
        """Several processes may share the cache."""
        with writing_to(path := self.folder / name):
            path.parent.mkdir(parents=True, exist_ok=True)
            (partial := path.with_name(f".{os.urandom(8).hex()}")).write_bytes(contents)
            partial.replace(path)


class BucketWeights(OrbaxWeights):
    """TensorStore checks each tile's CRC. An array's checksum would need a request for every tile, of every host."""

    def __init__(self, bucket: Bucket, manifest: JsonObject, config: ModelConfig | None) -> None:
        self._bucket = bucket
        super().__init__(bucket.folder, manifest, config)

    def read(self, name: str, index: Index) -> np.ndarray:
        try:
            return self.arrays[name].read(index)
        except ValueError as error:
            raise _unreadable(f"{self._bucket.url}/{self.arrays[name].path}", error) from error

    def _open_group(self, folder: Path, manifest: JsonObject, group: str) -> dict[str, StoredArray]:
        def open_array(name: str) -> StoredArray:
            try:
                return StoredArray(Path(group, name), self._bucket.store / f"{group}/{name}/")
            except ValueError as error:
                raise _unreadable(f"{self._bucket.url}/{group}/{name}", error) from error

        with ThreadPoolExecutor(_REQUESTS) as pool:
            return dict(zip(names := tensor_names(folder, manifest, group), pool.map(open_array, names), strict=True))


def _unreadable(url: str, error: ValueError) -> CheckpointError:
    cause = re.split(r" \[\w[\w ]*=", str(error))[0]
    return CheckpointError(f"{url} cannot be read ({cause:.400}). Check the address, your access and the upload.")
