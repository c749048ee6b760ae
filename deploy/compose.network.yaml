# Opens the server, and only the server, to other machines. They need the token.
#
# docker compose -f deploy/compose.yaml -f deploy/compose.network.yaml up --build --wait
services:
  casi:
    environment:
      CASI_TOKEN: ${CASI_TOKEN:?set it to a long random string}
      CASI_INSECURE: "false"
    ports: !override ["50051:50051"]
