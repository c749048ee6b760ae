"""Runs a user's evaluator or scorer. Users need only `casi.evaluators`; this package is private.

A batch of calls goes from a runner to a host, and its answers come back the same way:

    runner in the server ---------------------- socket --> host, in a worker or the user's process
    runner in the server -- gRPC --> gateway -- socket --> host, under `serve`
    runner in the server -- gRPC --> a remote in another language

- What travels: `calls`, encoded by `packed`, or by `messages` for other languages.
- The plug-in's side: `loading` builds it, `host` takes batches off the socket, and `answering`
  calls it with `arguments`. `live` and `serving` start a host in the user's own process.
- The caller's side: `runners`, which the server and `casi check` both use.
"""
