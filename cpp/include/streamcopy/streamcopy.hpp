#pragma once

#include <streamcopy/add.hpp>
#include <streamcopy/batch.hpp>
#include <streamcopy/buffer.hpp>
#include <streamcopy/copy.hpp>
#include <streamcopy/device.hpp>
#include <streamcopy/error.hpp>
#include <streamcopy/layers.hpp>
#include <streamcopy/mem_ops.hpp>
#include <streamcopy/memcpy.hpp>
#include <streamcopy/memory.hpp>
#include <streamcopy/prepared.hpp>
#include <streamcopy/registration.hpp>
#include <streamcopy/settings.hpp>
#include <streamcopy/stream.hpp>
#include <streamcopy/transfer.hpp>
#include <streamcopy/typed.hpp>
