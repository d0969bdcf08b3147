// The floor that gRPC sets: answers each message of a stream with the bytes
// of a file, and parses nothing. Prints its port.
//
//   echo_server FILE callback | echo_server FILE queue THREADS

#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <fstream>
#include <iostream>
#include <iterator>
#include <string>
#include <thread>
#include <vector>

#include "tests/bench/peers/listen.h"

namespace {

class Reactor final : public grpc::ServerGenericBidiReactor {
 public:
  explicit Reactor(const grpc::Slice& reply) : reply_(&reply, 1) {
    StartRead(&request_);
  }
  void OnReadDone(bool ok) override {
    ok ? StartWrite(&reply_) : Finish(grpc::Status::OK);
  }
  void OnWriteDone(bool ok) override {
    ok ? StartRead(&request_) : Finish(grpc::Status::CANCELLED);
  }
  void OnDone() override { delete this; }

 private:
  grpc::ByteBuffer request_;
  grpc::ByteBuffer reply_;
};

class CallbackService final : public grpc::CallbackGenericService {
 public:
  explicit CallbackService(const grpc::Slice& reply) : reply_(reply) {}
  grpc::ServerGenericBidiReactor* CreateReactor(
      grpc::GenericCallbackServerContext* /*context*/) override {
    return new Reactor(reply_);
  }

 private:
  const grpc::Slice& reply_;
};

class QueuedCall {
 public:
  QueuedCall(grpc::AsyncGenericService& service,
             grpc::ServerCompletionQueue& queue, const grpc::Slice& reply)
      : service_(service), queue_(queue), reply_(reply) {
    service.RequestCall(&context_, &stream_, &queue, &queue, this);
  }

  void Proceed(bool ok) {
    if (stage_ == kAccepting) new QueuedCall(service_, queue_, reply_);
    if (stage_ == kFinishing) {
      delete this;
    } else if (!ok) {
      stage_ = kFinishing;
      stream_.Finish(grpc::Status::OK, this);
    } else if (stage_ == kReading) {
      stage_ = kWriting;
      stream_.Write(grpc::ByteBuffer(&reply_, 1), this);
    } else {
      stage_ = kReading;
      stream_.Read(&request_, this);
    }
  }

 private:
  grpc::AsyncGenericService& service_;
  grpc::ServerCompletionQueue& queue_;
  const grpc::Slice& reply_;
  grpc::GenericServerContext context_;
  grpc::GenericServerAsyncReaderWriter stream_{&context_};
  grpc::ByteBuffer request_;
  enum { kAccepting, kReading, kWriting, kFinishing } stage_ = kAccepting;
};

}  // namespace

int main(int argc, char** argv) {
  if (argc < 3) return 2;
  std::ifstream file(argv[1], std::ios::binary);
  const grpc::Slice reply(
      std::string(std::istreambuf_iterator<char>(file), {}));
  grpc::ServerBuilder builder;
  int port = 0;
  reflexd::ListenAsPeer(builder, port);

  CallbackService callback_service(reply);
  grpc::AsyncGenericService queue_service;
  std::vector<std::unique_ptr<grpc::ServerCompletionQueue>> queues(
      argc > 3 ? std::stoi(argv[3]) : 0);
  for (auto& queue : queues) queue = builder.AddCompletionQueue();
  if (queues.empty()) {
    builder.RegisterCallbackGenericService(&callback_service);
  } else {
    builder.RegisterAsyncGenericService(&queue_service);
  }
  const std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  for (const auto& queue : queues) {
    std::thread([&] {
      new QueuedCall(queue_service, *queue, reply);
      void* tag = nullptr;
      for (bool ok = false; queue->Next(&tag, &ok);) {
        static_cast<QueuedCall*>(tag)->Proceed(ok);
      }
    }).detach();
  }
  std::cout << port << std::endl;
  server->Wait();
}
