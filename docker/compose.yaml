# docs/docker.md lists the settings.
name: fedsieve

x-container: &container
  image: fedsieve
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  # Bounded, so that a run that cannot succeed ends too.
  restart: on-failure:5

x-environment: &environment
  WORKERS: ${WORKERS:-8}
  SETTINGS: ${SETTINGS:-}
  RUN: ${RUN:-digits-${WORKERS:-8}}
  # Docker passes its client's proxy on to containers, and gRPC would use it.
  no_proxy: coordinator,localhost,127.0.0.1

x-worker: &worker
  <<: *container
  pull_policy: never
  command: [python, /opt/fedsieve/worker.py]
  # Only started, not healthy: workers keep dialling, and load torch meanwhile.
  depends_on: [coordinator]
  # Their lines would bury the coordinator's. `docker compose logs` has them.
  attach: false
  environment:
    <<: *environment
    # The coordinator sees neither of these two.
    ATTACKERS: ${ATTACKERS:-}
    ATTACK: ${ATTACK:-label-flip}
    PATIENCE: ${PATIENCE:-}
    XDG_STATE_HOME: /state
  healthcheck:
    # An established connection (01) to port 7433 (1D09).
    test: [CMD, grep, -qs, ":1D09 01 ", /proc/net/tcp, /proc/net/tcp6]
    interval: 5s
    start_period: 2m

services:
  coordinator:
    <<: *container
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args: [BASE_IMAGE, TORCH_INDEX, PIP_INDEX_URL]
    pull_policy: build
    command: [python, /opt/fedsieve/coordinator.py]
    environment: *environment
    volumes:
      - runs:/runs
      - invite-1:/invites/worker-1
      - invite-2:/invites/worker-2
      - invite-3:/invites/worker-3
      - invite-4:/invites/worker-4
      - invite-5:/invites/worker-5
      - invite-6:/invites/worker-6
      - invite-7:/invites/worker-7
      - invite-8:/invites/worker-8
    stop_grace_period: 30s
    healthcheck:
      test: [CMD-SHELL, 'fedsieve health --out "/runs/$$RUN"']
      interval: 10s
      timeout: 30s
      start_period: 2m

  # A service each, since replicas would share their mounts. `make up` adds or removes some to match WORKERS.
  worker-1: {<<: *worker, hostname: worker-1, volumes: ["invite-1:/invite:ro", "state-1:/state"]}
  worker-2: {<<: *worker, hostname: worker-2, volumes: ["invite-2:/invite:ro", "state-2:/state"]}
  worker-3: {<<: *worker, hostname: worker-3, volumes: ["invite-3:/invite:ro", "state-3:/state"]}
  worker-4: {<<: *worker, hostname: worker-4, volumes: ["invite-4:/invite:ro", "state-4:/state"]}
  worker-5: {<<: *worker, hostname: worker-5, volumes: ["invite-5:/invite:ro", "state-5:/state"]}
  worker-6: {<<: *worker, hostname: worker-6, volumes: ["invite-6:/invite:ro", "state-6:/state"]}
  worker-7: {<<: *worker, hostname: worker-7, volumes: ["invite-7:/invite:ro", "state-7:/state"]}
  worker-8: {<<: *worker, hostname: worker-8, volumes: ["invite-8:/invite:ro", "state-8:/state"]}

volumes:
  runs:
  invite-1:
  invite-2:
  invite-3:
  invite-4:
  invite-5:
  invite-6:
  invite-7:
  invite-8:
  state-1:
  state-2:
  state-3:
  state-4:
  state-5:
  state-6:
  state-7:
  state-8:
