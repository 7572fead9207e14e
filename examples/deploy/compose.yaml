# Set LOCKSTEP_CLUSTER_SECRET and LOCKSTEP_ADMIN_PASSWORD, and then: docker compose up --build
name: lockstep

x-node: &node
  build:
    context: ../..
    dockerfile: examples/deploy/Dockerfile
  restart: unless-stopped
  # A node blocks its publishers at 60% of this.
  mem_limit: 2g
  environment:
    LOCKSTEP_PEERS: n1=n1:7672,n2=n2:7672,n3=n3:7672
    LOCKSTEP_PEER_ADDR: 0.0.0.0:7672
    LOCKSTEP_CLUSTER_SECRET: ${LOCKSTEP_CLUSTER_SECRET:?set it to 32 random characters}
    LOCKSTEP_ADMIN_USER: admin
    LOCKSTEP_ADMIN_PASSWORD: ${LOCKSTEP_ADMIN_PASSWORD:?set it to the password for admin}

services:
  n1:
    <<: *node
    command: [serve, --node, n1]
    ports: ["127.0.0.1:5681:5672", "127.0.0.1:15681:15672"]
    volumes: ["n1:/var/lib/lockstep"]
  n2:
    <<: *node
    command: [serve, --node, n2]
    ports: ["127.0.0.1:5682:5672", "127.0.0.1:15682:15672"]
    volumes: ["n2:/var/lib/lockstep"]
  n3:
    <<: *node
    command: [serve, --node, n3]
    ports: ["127.0.0.1:5683:5672", "127.0.0.1:15683:15672"]
    volumes: ["n3:/var/lib/lockstep"]

volumes:
  n1:
  n2:
  n3:
