#pragma once

#define STREAMCOPY_API __attribute__((visibility("default")))
