from streamcopy.rmm import DeviceBuffer

print(DeviceBuffer.to_device(b"abc").tobytes())  # Prints b'abc'
