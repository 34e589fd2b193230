.PHONY: protos
protos: dev ## Generate the gRPC stubs, which are committed, from the .proto files
	$(BIN)/python -m grpc_tools.protoc -I proto --python_out=proto --grpc_python_out=proto \
		--mypy_out=quiet:proto --mypy_grpc_out=quiet:proto $(wildcard proto/warmpod_proto/stubs/*.proto)
