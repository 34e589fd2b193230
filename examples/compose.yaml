# A router in front of three timed workers, which it finds by their DNS name.
#
#   docker compose -f examples/compose.yaml up --build
#   curl -i 127.0.0.1:8080/v1/completions -H 'content-type: application/json' -d '{"model": "demo", "prompt": "Hi"}'
#   docker compose -f examples/compose.yaml up -d --scale worker=6
#
# The status page is at http://127.0.0.1:8081.
name: warmpod

x-warmpod: &warmpod
  build: ..
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]

services:
  router:
    <<: *warmpod
    command:
      - router
      - --listen=0.0.0.0:8080
      - --admin=0.0.0.0:8081
      - --dns=http://worker:8000,events=tcp://worker:5557,replay=tcp://worker:5657
    ports:
      - 127.0.0.1:8080:8080
      - 127.0.0.1:8081:8081
    depends_on: [worker]

  worker:
    <<: *warmpod
    command:
      - worker
      - --model=demo
      - --backend=timed
      - --listen=0.0.0.0:8000
      - --events=tcp://0.0.0.0:5557
      - --replay=tcp://0.0.0.0:5657
    deploy:
      replicas: 3
