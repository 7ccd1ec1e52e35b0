# A three-node ensemble at 127.0.0.1:2181,127.0.0.1:2182,127.0.0.1:2183.
#
#   docker compose -f testcontainers/compose.yaml up -d
#   docker compose -f testcontainers/compose.yaml down -v
x-member: &member
  image: ${ZKLOCK_TEST_IMAGE:-zookeeper:3.9}
  healthcheck:
    test: [CMD, bash, -c, "exec 3<>/dev/tcp/127.0.0.1/2181 && echo srvr >&3 && grep -q ^Mode <&3"]
    interval: 2s
    timeout: 2s
    retries: 30

x-settings: &settings
  ZOO_SERVERS: server.1=zk1:2888:3888;2181 server.2=zk2:2888:3888;2181 server.3=zk3:2888:3888;2181
  ZOO_4LW_COMMANDS_WHITELIST: srvr,mntr,wchp
  ZOO_ADMINSERVER_ENABLED: "false"
  ZOO_MAX_CLIENT_CNXNS: 0

services:
  zk1:
    <<: *member
    environment: { <<: *settings, ZOO_MY_ID: 1 }
    ports: ["127.0.0.1:2181:2181"]
  zk2:
    <<: *member
    environment: { <<: *settings, ZOO_MY_ID: 2 }
    ports: ["127.0.0.1:2182:2181"]
  zk3:
    <<: *member
    environment: { <<: *settings, ZOO_MY_ID: 3 }
    ports: ["127.0.0.1:2183:2181"]
