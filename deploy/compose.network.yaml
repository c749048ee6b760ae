# Opens the server, and only the server, to other machines. They need the token, and ca.pem.
#
# casi certificates THIS_HOST --out deploy/tls
# chmod 644 deploy/tls/server-key.pem  # for the container's user; the folder stays private
# docker compose -f deploy/compose.yaml -f deploy/compose.network.yaml up --build --wait
services:
  casi:
    environment:
      CASI_TOKEN: ${CASI_TOKEN:?set it to a long random string}
      CASI_TLS_CERT: /run/secrets/server.pem
      CASI_TLS_KEY: /run/secrets/server-key.pem
      CASI_INSECURE: "false"
    secrets: [server.pem, server-key.pem]
    ports: !override ["50051:50051"]

secrets:
  server.pem: { file: tls/server.pem }
  server-key.pem: { file: tls/server-key.pem }
