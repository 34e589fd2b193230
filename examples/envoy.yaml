# Envoy in front of the pods, with warmpod as its endpoint picker:
#
#   warmpod router --ext-proc 127.0.0.1:9002 --pod http://127.0.0.1:8000,events=tcp://127.0.0.1:5557
#   envoy -c examples/envoy.yaml
#
# Clients then talk to 127.0.0.1:10000.
static_resources:
  listeners:
    - name: inference
      address:
        socket_address: {address: 127.0.0.1, port_value: 10000}
      # Envoy holds a request's body while the picker reads it. This matches --max-body-bytes.
      per_connection_buffer_limit_bytes: 33554432
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: inference
                # An answer that is not streamed is silent until it is complete.
                stream_idle_timeout: 3600s
                route_config:
                  virtual_hosts:
                    - name: pods
                      domains: ["*"]
                      routes:
                        - match: {prefix: /}
                          route: {cluster: chosen-pod, timeout: 0s}
                          request_headers_to_remove: [x-gateway-destination-endpoint]
                http_filters:
                  - name: envoy.filters.http.ext_proc
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor
                      grpc_service:
                        envoy_grpc: {cluster_name: warmpod}
                        initial_metadata: [{key: x-warmpod-mode-override, value: "true"}]
                      # The picker asks for the bodies that it needs, and so for only a few streams at a time.
                      # Before Envoy 1.40, drop this and the metadata above, and make both body modes FULL_DUPLEX_STREAMED.
                      allow_mode_override: true
                      # Keep this false. Without the picker, a client could name the destination itself.
                      failure_mode_allow: false
                      # The picker may hold a request while all pods are saturated.
                      message_timeout: 600s
                      processing_mode:
                        request_header_mode: SEND
                        request_body_mode: NONE
                        request_trailer_mode: SEND
                        response_header_mode: SEND
                        response_body_mode: NONE
                        response_trailer_mode: SEND
                      metadata_options:
                        forwarding_namespaces:
                          untyped: [envoy.lb, envoy.lb.subset_hint]
                        receiving_namespaces:
                          untyped: [envoy.lb]
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
  clusters:
    # This kind of cluster dials the one address that the picker names, so leave --ext-proc-fallbacks at 0.
    - name: chosen-pod
      type: ORIGINAL_DST
      lb_policy: CLUSTER_PROVIDED
      connect_timeout: 3s
      original_dst_lb_config:
        metadata_key:
          key: envoy.lb
          path: [{key: x-gateway-destination-endpoint}]
      circuit_breakers:
        thresholds: [{max_connections: 10000, max_pending_requests: 10000, max_requests: 10000}]
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          # Engines close an idle connection after 5 s.
          common_http_protocol_options: {idle_timeout: 4s}
          explicit_http_config:
            http_protocol_options: {}
    - name: warmpod
      type: STATIC
      connect_timeout: 1s
      load_assignment:
        cluster_name: warmpod
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: {address: 127.0.0.1, port_value: 9002}
      circuit_breakers:
        thresholds: [{max_pending_requests: 10000, max_requests: 10000}]
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config:
            http2_protocol_options: {}
