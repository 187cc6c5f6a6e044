#pragma once

#include <memory>
#include <string>

#include "shardsim/device/device.h"
#include "shardsim/runtime/host.h"

namespace shardsim::sim::runtime {

/// One rank's view of a device, whose streams check placement and order as work is enqueued.
class SimulatedDevice final : public Device {
 public:
  SimulatedDevice(Host& host, DeviceId id) : host_(host), id_(id) {}

  [[nodiscard]] DeviceId id() const override { return id_; }
  [[nodiscard]] std::unique_ptr<Stream> create_stream(std::string name) override;

 private:
  Host& host_;
  DeviceId id_;
};

}  // namespace shardsim::sim::runtime
