"""Serves the real ML Metadata store over gRPC, since its Python package has no server. Runs in that package's venv."""

import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
from ml_metadata.metadata_store.pywrap.metadata_store_extension import metadata_store
from ml_metadata.proto import metadata_store_pb2, metadata_store_service_pb2

SERVICE = metadata_store_service_pb2.DESCRIPTOR.services_by_name["MetadataStoreService"]
STATUS = {status.value[0]: status for status in grpc.StatusCode}
ONE_AT_A_TIME = threading.Lock()


def open_store():
    config = metadata_store_pb2.ConnectionConfig(sqlite={"filename_uri": "/tmp/metadata.db"})
    return metadata_store.CreateMetadataStore(config.SerializeToString(), b"")


def handler(store, function):
    def answer(request, context):
        with ONE_AT_A_TIME:
            response, error, code = function(store, request)
        if code:
            context.abort(STATUS[code], error.decode())
        return response

    return grpc.unary_unary_rpc_method_handler(answer)


if __name__ == "__main__":
    store = open_store()
    names = [method.name for method in SERVICE.methods if hasattr(metadata_store, method.name)]
    handlers = {name: handler(store, getattr(metadata_store, name)) for name in names}
    server = grpc.server(ThreadPoolExecutor(8), [grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)])
    server.add_insecure_port("0.0.0.0:8080")
    server.start()
    server.wait_for_termination()
