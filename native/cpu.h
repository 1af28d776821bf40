#ifndef EADNET_CPU_H
#define EADNET_CPU_H

#ifdef _WIN32
#define EADNET_EXPORT __declspec(dllexport)
#else
#define EADNET_EXPORT __attribute__((visibility("default")))
#endif

EADNET_EXPORT int eadnet_cpu_supports(const char *name);

#endif
