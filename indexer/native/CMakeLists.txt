cmake_minimum_required(VERSION 3.18)
project(warmpod_native LANGUAGES CXX)
