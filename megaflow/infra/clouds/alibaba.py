"""Calls to Alibaba Cloud with this machine's key, through its SDK, which blocks and so runs on threads."""

import asyncio
import json
import logging
import math
import os
import re
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from typing import Any, Self

from pydantic import SecretStr

from megaflow.infra.clouds.ram_role import ROLE_VARIABLE, Key, RamRole
from megaflow.schemas.boot_settings import KmsSecret
from megaflow.schemas.errors import BadInput, Outage, to_install

KEY_SECONDS = 60
"""A RAM role's key is replaced well before it expires, so one this old is still good."""
CALL_SECONDS = 60
THREADS = 16

NETWORK_FAULT = re.compile(r"timed out|Connection (refused|reset|aborted)|ProxyError|SSL: \w+|Errno -\d\] [\w ]+")

Answer = dict[str, Any]


class ApiRefusal(Exception):
    """The caller knows what its code means, and raises one of our errors in its place."""

    def __init__(self, action: str, status: int, code: str, message: object) -> None:
        # A complaint about a signature, or a proxy's error page, repeats the whole call with its key and token.
        is_safe = not any(word in str(message) for word in ("AccessKeyId", "SecurityToken", "ServerResponseBody"))
        reason = " ".join(str(message).split())[:300] if is_safe else f"status {status}"
        super().__init__(f"Alibaba Cloud refused {action} with {code}: {reason}")
        self.code = code
        self.is_throttling = status == 429 or "Throttling" in code
        self.is_failure = status >= 500


class Sdk:
    """Its own errors and its log quote a call's key and token, so neither gets out."""

    def __init__(self, region: str, *packages: str) -> None:
        self._region, self._packages, self._source = region, packages, _key_source()
        self._threads = ThreadPoolExecutor(THREADS, "alibaba")
        self._client: Any = None
        self._key: Key | None = None
        self._key_read, self._renewing = -math.inf, asyncio.Lock()

    async def __aenter__(self) -> Self:
        try:
            for name in ("aliyunsdkcore.client", *self._packages):
                await asyncio.to_thread(import_module, name)
        except ImportError:
            raise BadInput(f"ECS, ACR and KMS need Alibaba's SDK: {to_install('aliyun')}") from None
        logging.getLogger("aliyunsdkcore").setLevel(logging.CRITICAL)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        if self._client:
            self._client.session.close()

    async def call(self, product: str, version: str, action: str, query: Mapping[str, str], at: str | None) -> Answer:
        """For a product whose own package is not installed."""
        from aliyunsdkcore.request import RpcRequest

        request = RpcRequest(product, version, action)
        request.set_method("POST")
        request.set_query_params(dict(query))
        return await self.send(request, at)

    async def send(self, request: Any, at: str | None) -> Answer:
        """`at` is in place of the region's own address."""
        from aliyunsdkcore.acs_exception.exceptions import ClientException, ServerException

        # Left to itself, the SDK speaks plain HTTP, to an address that it may first ask another service for.
        endpoint = at or f"https://{request.get_product().lower()}.{self._region}.aliyuncs.com"
        request.set_endpoint(endpoint)
        await self._renew()
        action, loop = request.get_action_name(), asyncio.get_running_loop()
        try:
            body = await loop.run_in_executor(self._threads, self._client.do_action_with_exception, request)
            return dict(json.loads(body))
        except ServerException as error:
            raise ApiRefusal(action, error.http_status, str(error.error_code), error.message) from None
        except (ClientException, ValueError, TypeError) as error:
            cause = found[0] if (found := NETWORK_FAULT.search(str(error))) else "nothing that can be read"
            raise Outage(f"{action} got no answer from {endpoint} ({cause})") from None

    async def _renew(self) -> None:
        async with self._renewing:
            if time.monotonic() - self._key_read < KEY_SECONDS:
                return
            key = await self._source.key() if isinstance(self._source, RamRole) else self._source
            if key != self._key:
                self._client = await asyncio.to_thread(_client, self._region, key)
            self._key, self._key_read = key, time.monotonic()


async def acr_login(region: str, instance_id: str, endpoint: str | None = None) -> tuple[str, str, float]:
    """A user name, its password, and the Unix time at which they expire. Each call gets a new login."""
    action, wanted = ("cr", "2018-12-01", "GetAuthorizationToken"), ["TempUsername", "AuthorizationToken", "ExpireTime"]
    user, password, expires = await _ask(region, endpoint, action, {"InstanceId": instance_id}, wanted)
    return user, password, int(expires) / 1000


async def read_secret(secret: KmsSecret) -> SecretStr:
    action = "kms", "2016-01-20", "GetSecretValue"
    [text] = await _ask(secret.region, secret.endpoint, action, {"SecretName": secret.name}, ["SecretData"])
    return SecretStr(text)


async def _ask(
    region: str, endpoint: str | None, action: tuple[str, str, str], query: dict[str, str], wanted: list[str]
) -> list[Any]:
    try:
        async with Sdk(region) as sdk:
            answer = await sdk.call(*action, query, endpoint)
        if answer.keys() >= set(wanted):
            return [answer[name] for name in wanted]
        # ACR refuses inside a 200.
        raise ApiRefusal(action[2], 200, str(answer.get("Code")), answer.get("Message", f"it gave no {wanted[0]}"))
    except ApiRefusal as refusal:
        kind = Outage if refusal.is_throttling or refusal.is_failure else BadInput
        raise kind(f"{', '.join(query.values())}: {refusal}") from None


def _key_source() -> Key | RamRole:
    key, secret = os.environ.get("ALIBABA_CLOUD_ACCESS_KEY_ID"), os.environ.get("ALIBABA_CLOUD_ACCESS_KEY_SECRET")
    if key and secret:
        return Key(key, secret, os.environ.get("ALIBABA_CLOUD_SECURITY_TOKEN"))
    if role := RamRole.of_this_machine():
        return role
    raise BadInput(
        "there is no key for Alibaba Cloud: set ALIBABA_CLOUD_ACCESS_KEY_ID and ALIBABA_CLOUD_ACCESS_KEY_SECRET, "
        f"or {ROLE_VARIABLE} to the name of this machine's RAM role"
    )


def _client(region: str, key: Key) -> Any:
    from aliyunsdkcore.auth.credentials import AccessKeyCredential, StsTokenCredential
    from aliyunsdkcore.client import AcsClient

    given = StsTokenCredential(key.id, key.secret, key.token) if key.token else AccessKeyCredential(key.id, key.secret)
    return AcsClient(region_id=region, credential=given, auto_retry=False, timeout=CALL_SECONDS, pool_size=THREADS)
