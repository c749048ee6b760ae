# Opens the server, and only the server, to other machines. They need a team's token, and ca.pem.
# docs/guides/operate.md has the commands that fill tls/live.
services:
  casi:
    environment:
      CASI_TEAMS: /etc/casi/teams.json
      CASI_TLS_CERT: /etc/casi/server.pem
      CASI_TLS_KEY: /etc/casi/server-key.pem
      CASI_INSECURE: "false"
    # The whole folder: a file that is mounted alone is not followed when it is replaced.
    volumes: ["./tls/live:/etc/casi:ro"]
    ports: !override ["50051:50051"]
