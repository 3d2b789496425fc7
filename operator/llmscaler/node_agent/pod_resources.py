"""Asks the kubelet which devices each pod has."""

from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from llmscaler.api.gpus import Allocation

DEADLINE_SECONDS = 5

_Field = descriptor_pb2.FieldDescriptorProto
# The fields that we read of the kubelet's v1 API, as (number, name, type); "*" is repeated.
_MESSAGES = {
    "Devices": [(1, "resource_name", "string"), (2, "device_ids", "*string")],
    "Container": [(2, "devices", "*Devices")],
    "Pod": [(1, "name", "string"), (2, "namespace", "string"), (3, "containers", "*Container")],
    "Reply": [(1, "pods", "*Pod")],
}


class KubeletError(Exception):
    """The pod-resources API could not be read."""


def _reply_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="pod_resources.proto", syntax="proto3")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for number, name, kind in fields:
            label = _Field.LABEL_REPEATED if kind.startswith("*") else _Field.LABEL_OPTIONAL
            field = message.field.add(name=name, number=number, label=label)
            if kind.endswith("string"):
                field.type = _Field.TYPE_STRING
            else:
                field.type, field.type_name = _Field.TYPE_MESSAGE, kind.lstrip("*")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Reply"))


_Reply = _reply_class()


def read_allocations(socket_path: str) -> list[Allocation]:
    """Blocks. A new channel each time, as a restarted kubelet makes a new socket."""
    try:
        with grpc.insecure_channel(f"unix:{socket_path}") as channel:
            call: Any = channel.unary_unary("/v1.PodResourcesLister/List")
            reply = _Reply.FromString(call(b"", timeout=DEADLINE_SECONDS))
    except grpc.RpcError as error:
        raise KubeletError(f"the kubelet's pod-resources API failed: {error.details()}") from error
    return [
        Allocation(
            namespace=pod.namespace,
            pod=pod.name,
            resource=devices.resource_name,
            devices=list(devices.device_ids),
        )
        for pod in reply.pods
        for container in pod.containers
        for devices in container.devices
    ]
