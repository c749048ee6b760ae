"""A gRPC server whose answers a test scripts, to reach orders of events that are rare in life."""

import queue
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


def result(request, *, evaluator="scripted@1", name="scripted", beta=0.2):
    answer = pb.Result(
        id=request.group.id,
        rollouts=[pb.RolloutResult(value=7)],
        evaluator_calls=3,
        evaluator=evaluator,
        evaluator_name=name,
        defaults=pb.Options(beta=beta),
    )
    return pb.AssignResponse(token=request.token, result=answer)


def error(request, code, message="scripted"):
    return pb.AssignResponse(token=request.token, error=pb.Error(code=code, message=message))


def hold(request):
    return None


class ScriptedServer(credit_pb2_grpc.CreditServiceServicer):
    """`answer(request)` gives a response, None for silence, or a status to end the call with, which
    may be paired with its details."""

    def __init__(self, answer=result, *, host="127.0.0.1", port=0, options=()):
        self.answer = answer
        self.messages = []
        self.cancelled = []
        """Tokens that were cancelled with their call."""
        self.peers = set()
        self._outboxes = {}
        self._server = grpc.server(
            ThreadPoolExecutor(256), options=[("grpc.max_receive_message_length", -1), *options]
        )
        credit_pb2_grpc.add_CreditServiceServicer_to_server(self, self._server)
        self.port = self._server.add_insecure_port(f"{host}:{port}")
        self.address = f"{host}:{self.port}"

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *_):
        self.stop(0).wait()

    def stop(self, grace):
        return self._server.stop(grace)

    @property
    def requests(self):
        return [request for message in self.messages for request in message.requests]

    def reply(self, response):
        self._outboxes[response.token].put(response)

    def Describe(self, request, context):
        return pb.DescribeResponse(evaluator="scripted@1", defaults=pb.Options(beta=0.2))

    def AssignStream(self, messages, context):
        first, outbox = next(messages), queue.SimpleQueue()
        owed = {request.token for request in first.requests}
        self._outboxes |= dict.fromkeys(owed, outbox)
        self.messages.append(first)
        self.peers.add(context.peer())

        def cancel():
            self.cancelled += owed
            owed.clear()
            outbox.put(None)

        if not context.add_callback(cancel):
            cancel()
        for request in first.requests:
            outbox.put(self.answer(request))
        while owed:
            if isinstance(item := outbox.get(), pb.AssignResponse):
                owed.discard(item.token)
                yield pb.AssignStreamResponse(responses=[item])
            elif item:
                owed.clear()
                if item is not grpc.StatusCode.OK:
                    context.abort(*(item if isinstance(item, tuple) else (item, "scripted")))
