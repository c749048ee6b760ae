"""A gRPC server whose answers a test scripts, to reach orders of events that are rare in life."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc

import casi
from casi.v1 import credit_pb2 as pb
from casi.v1 import credit_pb2_grpc


def group(name, payload_bytes=0):
    action = casi.Action("a", ["d"], [1.0], [1.0], payloads=[bytes(payload_bytes)])
    return casi.Group([casi.Rollout([action], 0.0)], id=str(name))


def groups(count, payload_bytes=0):
    return (group(index, payload_bytes) for index in range(count))


def ids(count):
    return [str(index) for index in range(count)]


def result(request, *, evaluator="scripted@1", beta=0.2):
    answer = pb.Result(
        id=request.group.id,
        rollouts=[pb.RolloutResult(value=7)],
        evaluator_calls=3,
        evaluator=evaluator,
        defaults=pb.Options(beta=beta),
    )
    return pb.AssignResponse(token=request.token, result=answer)


def error(request, code, message="scripted"):
    return pb.AssignResponse(token=request.token, error=pb.Error(code=code, message=message))


def hold(request):
    return None


class ScriptedServer(credit_pb2_grpc.CreditServiceServicer):
    """`answer(request)` gives a response, a status to end the stream with, or None for silence."""

    def __init__(self, answer=result, *, host="127.0.0.1", port=0):
        self.answer = answer
        self.messages = []
        self.outbox = None  # of the latest stream
        self._server = grpc.server(
            ThreadPoolExecutor(8), options=[("grpc.max_receive_message_length", -1)]
        )
        credit_pb2_grpc.add_CreditServiceServicer_to_server(self, self._server)
        self.port = self._server.add_insecure_port(f"{host}:{port}")
        self.address = f"{host}:{self.port}"

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *_):
        self._server.stop(0).wait()

    @property
    def requests(self):
        return [request for message in self.messages for request in message.requests]

    @property
    def cancelled(self):
        return [token for message in self.messages for token in message.cancelled_tokens]

    def Describe(self, request, context):
        return pb.DescribeResponse(evaluator="scripted@1", defaults=pb.Options(beta=0.2))

    def AssignStream(self, messages, context):
        outbox = self.outbox = queue.SimpleQueue()
        threading.Thread(target=self._read, args=(messages, outbox), daemon=True).start()
        while isinstance(item := outbox.get(), pb.AssignResponse):
            yield pb.AssignStreamResponse(responses=[item])
        if item != grpc.StatusCode.OK:
            context.abort(item, "scripted")

    def _read(self, messages, outbox):
        try:
            for message in messages:
                self.messages.append(message)
                for answer in filter(None, map(self.answer, message.requests)):
                    outbox.put(answer)
        except grpc.RpcError:
            pass
        outbox.put(grpc.StatusCode.OK)
