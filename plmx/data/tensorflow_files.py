"""TensorFlow's record files and protobuf messages, without TensorFlow."""

import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import google_crc32c

from plmx.data.text_files import LONGEST_RECORD


def message_class(name: str, messages: Mapping[str, Mapping[int, str]]) -> Any:
  """From each message's fields by their numbers, as in a .proto file: `repeated float value`."""
  from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

  file = descriptor_pb2.FileDescriptorProto(name=f"{name}.proto", syntax="proto3")
  for message_name, fields in messages.items():
    message = file.message_type.add(name=message_name)
    for number, declaration in fields.items():
      *label, kind, field_name = declaration.split()
      typed: Any = {"type_name": kind} if kind in messages else {"type": f"TYPE_{kind.upper()}"}
      if label == ["oneof"]:  # Such a field is written even when it is 0.
        typed["oneof_index"] = len(message.oneof_decl)
        message.oneof_decl.add(name=f"has_{field_name}")
      typed["label"] = "LABEL_REPEATED" if label == ["repeated"] else "LABEL_OPTIONAL"
      message.field.add(name=field_name, number=number, **typed)
  pool = descriptor_pool.DescriptorPool()
  pool.Add(file)
  return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))


def _checksum(data: bytes) -> bytes:
  crc = google_crc32c.value(data)
  return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def as_record(payload: bytes) -> bytes:
  length = struct.pack("<Q", len(payload))
  return length + _checksum(length) + payload + _checksum(payload)


def read_records(path: Path) -> Iterator[bytes]:
  """The payloads of a TFRecord file. Raises ValueError where it is damaged."""
  with open(path, "rb") as file:

    def checked(size: int) -> bytes:
      data, checksum = file.read(size), file.read(4)
      if len(checksum) < 4:
        raise ValueError("it is cut short")
      if checksum != _checksum(data):
        raise ValueError("a checksum is wrong")
      return data

    while file.peek(1):
      (length,) = struct.unpack("<Q", checked(8))
      if length > 4 * LONGEST_RECORD:
        raise ValueError(f"a record has {length:,} bytes, over the {4 * LONGEST_RECORD:,} allowed")
      yield checked(length)
