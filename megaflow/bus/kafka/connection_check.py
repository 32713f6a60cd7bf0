"""The first contact with a cluster, made by hand because aiokafka only logs why it could not connect."""

import asyncio
import os
import ssl
from collections.abc import Iterable
from typing import Any

from aiokafka import errors
from aiokafka.conn import collect_hosts, create_conn
from aiokafka.protocol.metadata import MetadataRequest
from faststream.kafka.security import parse_security

from megaflow.bus.kafka.address import REQUEST_SECONDS, Address
from megaflow.schemas.errors import BadInput, MegaFlowError, Outage

Server = tuple[str, int]


async def check_connection(address: Address) -> str:
    """Return the cluster's id, or raise with the reason why this client cannot use it."""
    metadata = await discover(address)

    advertised = {(host, port) for _, host, port, _ in metadata.brokers}
    if advertised and not advertised & _given(address):
        try:
            await _first_answer(address, advertised)
        except MegaFlowError as error:
            raise type(error)(f"{address} sends clients on to its advertised.listeners, but {error}") from error
    return str(metadata.cluster_id)


async def discover(address: Address) -> Any:
    """The cluster's metadata, from whichever server in the URL is quickest, so that a frozen one delays nothing."""
    return await _first_answer(address, _given(address))


def _given(address: Address) -> set[Server]:
    return {(host, port) for host, port, _ in collect_hosts(address.servers)}


async def _first_answer(address: Address, servers: Iterable[Server]) -> Any:
    questions = [asyncio.create_task(_ask(address, server)) for server in servers]
    failures = []
    try:
        for question in asyncio.as_completed(questions):
            try:
                return await question
            except MegaFlowError as failure:
                failures.append(failure)
        raise max(failures, key=lambda failure: isinstance(failure, BadInput))
    finally:
        for task in questions:
            task.cancel()
        await asyncio.gather(*questions, return_exceptions=True)


async def _ask(address: Address, server: Server) -> Any:
    try:
        async with asyncio.timeout(REQUEST_SECONDS):
            connection = await create_conn(*server, client_id="megaflow", **parse_security(address.security))
            try:
                return await connection.send(MetadataRequest([]))
            finally:
                connection.close()
    except (errors.KafkaError, OSError) as error:
        raise _diagnosis(error, "Kafka at {}:{}".format(*server), address.security.use_ssl) from error


def _diagnosis(error: Exception, kafka: str, tls: bool) -> MegaFlowError:
    match error:
        case ssl.SSLCertVerificationError():
            return BadInput(
                f"{kafka} has a certificate that is not trusted ({error.verify_message}): see kafka.ca_file"
            )
        case ssl.SSLError() | ConnectionResetError() if tls:
            return BadInput(f"{kafka} failed the TLS handshake: check that this port uses TLS")
        case errors.UnsupportedSaslMechanismError():
            return BadInput(f"{kafka} does not offer this SASL mechanism: check kafka.mechanism")
        case errors.IllegalSaslStateError():
            return BadInput(f"{kafka} does not use SASL on this port: unset kafka.username and kafka.password")
        case errors.BrokerResponseError():
            return BadInput(f"{kafka} refused the user name or password: check kafka.username and kafka.password")
        case errors.KafkaConnectionError():
            wanted = "a client certificate (kafka.cert_file)" if tls else "TLS (kafka.tls)"
            return Outage(f"{kafka} hung up: it may need {wanted} or SASL (kafka.username)")
        case TimeoutError():
            return Outage(f"{kafka} did not answer in {REQUEST_SECONDS} s")
        case OSError(errno=int(number)) if number > 0:
            return Outage(f"{kafka} cannot be reached: {os.strerror(number)}")
        case _:
            return Outage(f"{kafka} cannot be reached: {error}")
